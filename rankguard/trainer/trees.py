"""Arrays of any library in dicts, lists and tuples."""

from collections.abc import Callable, Mapping
from typing import Any

KeyPath = tuple[Any, ...]


def map_leaves(
    function: Callable[[KeyPath, Any], Any], tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    def visit(node: Any, path: KeyPath) -> Any:
        if not isinstance(node, dict | list | tuple) or is_leaf(node):
            return function(path, node)
        if isinstance(node, dict):
            return {key: visit(member, (*path, key)) for key, member in node.items()}
        members = [visit(member, (*path, index)) for index, member in enumerate(node)]
        return getattr(type(node), "_make", type(node))(members)

    return visit(tree, ())


def leaves_of(tree: Any) -> dict[KeyPath, Any]:
    leaves: dict[KeyPath, Any] = {}
    map_leaves(leaves.__setitem__, tree)
    return leaves


def type_and_shape(leaf: Any) -> str:
    """Two leaves may stand in for each other if this is the same."""
    if not hasattr(leaf, "shape"):
        return type(leaf).__name__
    return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def first_mismatch(ours: Mapping[KeyPath, Any], saved: Mapping[KeyPath, Any]) -> str:
    """The first way in which the saved leaves differ from ours, or nothing."""
    for path, leaf in ours.items():
        if path not in saved:
            return f"it lacks {dotted(path)}"
        if type_and_shape(saved[path]) != type_and_shape(leaf):
            return f"it has {dotted(path)} as {type_and_shape(saved[path])}, where the model has {type_and_shape(leaf)}"
    return next((f"it has {dotted(path)}, which the model lacks" for path in saved if path not in ours), "")
