"""Arrays of any library in dicts, lists and tuples."""

from collections.abc import Callable, Mapping
from typing import Any

Path = tuple[Any, ...]


def map_leaves(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, member, (*path, key)) for key, member in tree.items()}
    if isinstance(tree, list | tuple):
        members = [map_leaves(function, member, (*path, index)) for index, member in enumerate(tree)]
        return getattr(type(tree), "_make", type(tree))(members)
    return function(path, tree)


def leaves_of(tree: Any) -> dict[Path, Any]:
    leaves: dict[Path, Any] = {}
    map_leaves(leaves.__setitem__, tree)
    return leaves


def form(leaf: Any) -> str:
    """Two leaves may stand in for each other if this is the same."""
    if not hasattr(leaf, "shape"):
        return type(leaf).__name__
    return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def misfit(ours: Mapping[Path, Any], saved: Mapping[Path, Any]) -> str:
    """The first way in which the saved leaves differ from ours, or nothing."""
    for path, leaf in ours.items():
        if path not in saved:
            return f"it lacks {dotted(path)}"
        if form(saved[path]) != form(leaf):
            return f"it has {dotted(path)} as {form(saved[path])}, where the model has {form(leaf)}"
    return next((f"it has {dotted(path)}, which the model lacks" for path in saved if path not in ours), "")
