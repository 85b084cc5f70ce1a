"""State in the agent's memory, which outlives a worker."""
