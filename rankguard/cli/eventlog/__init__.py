"""What the log folders of a job say happened to it."""
