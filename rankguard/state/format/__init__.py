"""The stored format, which is the same in memory and on disk."""
