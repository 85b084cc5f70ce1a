"""What the user's task is, and what its source shows before it runs."""
