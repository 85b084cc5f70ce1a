"""Training state as bytes: in the agent's memory, between ranks, and on disk. Nothing here imports a framework."""
