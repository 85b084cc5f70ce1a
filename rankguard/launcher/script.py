"""A look at the user's script before any worker runs it."""

import ast
import warnings
from pathlib import Path

from rankguard.errors import UsageError


def names_the_api(script: str) -> bool:
    """Whether the script mentions `resilient`, which tells how to treat a death before any rank calls it.

    Raises UsageError if the script cannot be read, and SyntaxError if it cannot be compiled.
    """
    try:
        source = Path(script).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the script {script}: {error.strerror}") from None
    if b"\0" in source:
        raise UsageError(f"{script} is not a Python script: it holds null bytes")
    with warnings.catch_warnings(action="ignore"):  # the workers will show them
        tree = ast.parse(source, script)
        compile(tree, script, "exec", dont_inherit=True)
    names = (getattr(node, "attr", None) or getattr(node, "name", None) for node in ast.walk(tree))
    return "resilient" in names
