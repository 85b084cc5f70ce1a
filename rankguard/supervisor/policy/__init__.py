"""Decides the remedy for a fault, the donors of a repair, and when to save."""
