"""The loops, and how a step is voted on and committed."""
