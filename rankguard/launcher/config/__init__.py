"""The options of `rankguard run`. `resolve.py` takes them through these steps, before any process starts.

1. `flags.py` is their table, and `values.py`, with its siblings, parses their text.
2. `sources/` finds a value for each: on the command line, in the environment, in a file or from Slurm.
3. `checks/`, `task/` and `binding/` check the values together, and against the host and the script.
4. `options.py` has the result.
"""
