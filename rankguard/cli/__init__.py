"""The `rankguard` command: one module or folder for each subcommand."""
