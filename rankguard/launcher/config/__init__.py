"""The options of `rankguard run`: their table, where values come from, and the checks before any process starts."""
