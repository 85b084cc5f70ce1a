"""`rankguard drill`: runs a job with and without faults, and checks that the results are bitwise identical."""
