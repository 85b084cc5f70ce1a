"""Pytrees with nodes of any type. A saved node is made again from a live one, so no type is ever imported by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import tree_util

from rankguard.errors import UsageError
from rankguard.state.format.tree import CustomNode, Unpackable
from rankguard.worker.local_state.stateful import is_nnx_object

_MODULE = "an NNX object inside other data. Pass it to job.protect() by a name of its own"


class _OpenNode(NamedTuple):
    node: CustomNode
    structure: Any  # JAX's, of this one level


class Trees:
    """The structures of the protected pytrees, by which saved nodes are made again."""

    def __init__(self) -> None:
        self.changed: set[str] = set()  # the types of nodes whose static fields are not as they were learnt
        self._known: dict[tuple[Any, ...], list[Any]] = {}  # one level of structure, by type and members' names

    def learn(self, value: object) -> None:
        if opened := _open(value):
            known = self._known.setdefault(_name(opened.node), [])
            if opened.structure not in known:
                known.append(opened.structure)
        for member in _members(opened.node if opened else value).values():
            self.learn(member)

    def members(self, value: object) -> CustomNode | None:
        if not (opened := _open(value)):
            return None
        if _name(opened.node) not in self._known:
            raise Unpackable(f"a {opened.node.kind} with other members than any that job.protect() was given")
        if opened.structure not in self._known[_name(opened.node)]:
            self.changed.add(opened.node.kind)
        return opened.node

    def shaped_like(self, live: object, saved: Any, leaf: Callable[[object, Any], object] = lambda _, it: it) -> Any:
        """`saved`, with real nodes. `leaf` gets each of its leaves after what the live tree has in that place."""
        opened = _open(live)
        live_members = _members(opened.node if opened else live)
        members = {
            key: self.shaped_like(live_members.get(key), member, leaf) for key, member in _members(saved).items()
        }
        if isinstance(saved, CustomNode):
            if opened and _name(opened.node) == _name(saved):
                return opened.structure.unflatten(members.values())
            if known := self._known.get(_name(saved)):
                return known[0].unflatten(members.values())
            raise UsageError(f"the saved state has a {saved.kind} of {list(saved)}, and no protected item has one")
        if isinstance(saved, dict):
            saved.update(members)
            return saved
        return type(saved)(members.values()) if isinstance(saved, list | tuple) else leaf(live, saved)


def holds_arrays(value: object) -> bool:
    """JAX's own, or nodes that only it knows."""
    return (
        isinstance(value, jax.Array | CustomNode)
        or bool(_open(value))
        or any(map(holds_arrays, _members(value).values()))
    )


def order_like(model: object, tree: object) -> None:
    """JAX sorts the keys of a dict that it makes again. This gives the tree's dicts the order of the model's."""
    if isinstance(model, dict) and isinstance(tree, dict) and model.keys() == tree.keys():
        for key in model:
            tree[key] = tree.pop(key)
    model_members = _members(opened.node if (opened := _open(model)) else model)
    for key, member in _members(opened.node if (opened := _open(tree)) else tree).items():
        order_like(model_members.get(key), member)


def _open(value: object) -> _OpenNode | None:
    """A node of a type that is not built in: its members, and its structure."""
    if type(value).__module__ in ("builtins", "collections") or tree_util.all_leaves([value]):
        return None
    if is_nnx_object(value):
        raise Unpackable(_MODULE)
    found, structure = tree_util.tree_flatten_with_path(value, is_leaf=lambda member: member is not value)
    node = CustomNode(type(value).__qualname__, ((_key(path[0]), member) for path, member in found))
    if len(node) != len(found):  # two members have one name
        node = CustomNode(node.kind, enumerate(member for _, member in found))
    return _OpenNode(node, structure)


def _key(entry: Any) -> object:
    key = next((getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)), entry)
    return key if type(key) in (str, int) else str(key)


def _members(value: object) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _name(node: CustomNode) -> tuple[Any, ...]:
    return node.kind, *node
