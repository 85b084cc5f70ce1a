"""The script's own loops around a loop of the job, such as one over epochs."""
