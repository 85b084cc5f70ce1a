"""State that only this rank has: random generators, and the position in the data."""
