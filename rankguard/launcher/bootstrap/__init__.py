"""The code that runs in a new worker process before the user's task does, and the fork server."""
