"""Hugging Face Accelerate: its prepared loaders, and the state that it keeps for the whole process."""
