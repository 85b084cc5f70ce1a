"""This process as the operating system and the interpreter show it."""
