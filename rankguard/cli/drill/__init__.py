"""`rankguard drill`: a job once with no fault and once with many, and whether the bits are the same."""
