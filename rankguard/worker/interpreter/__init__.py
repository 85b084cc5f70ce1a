"""What the interpreter can tell of the script: which code is its own, what that code does, and its frames."""
