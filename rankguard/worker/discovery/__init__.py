"""Finds the state that the script has not named."""
