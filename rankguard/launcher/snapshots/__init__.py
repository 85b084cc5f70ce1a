"""The agent's part in saved state. It needs no framework, and goes on after the workers have died."""
