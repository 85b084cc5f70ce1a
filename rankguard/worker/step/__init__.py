"""How a step is voted on and committed, and what the ranks do between two steps."""
