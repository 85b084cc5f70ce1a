"""What an exception or an exit means: the table of error texts, and the rules for reading it."""
