"""A standby, which runs the script before it has a rank, and the guard that keeps it from doing harm."""
