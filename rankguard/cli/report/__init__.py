"""`rankguard report`: one page on a job's faults and what they cost."""
