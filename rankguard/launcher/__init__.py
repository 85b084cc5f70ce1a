"""The agent that runs on each host: it starts the workers, keeps their snapshots and writes the logs."""
