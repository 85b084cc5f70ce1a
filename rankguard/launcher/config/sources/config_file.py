"""Reads --config. A value goes to its flag's parser as the text that was typed.

YAML's own types would turn `redirects: 1:2` into 62 and `rdzv_id: 010` into 8.
"""

import json
from pathlib import Path
from typing import Any

import yaml

from rankguard.common.files import read_file
from rankguard.common.yaml_file import NULL_TAG, TAG_PREFIX, Loader, describe_error
from rankguard.errors import UsageError
from rankguard.launcher.config import torchrun_values, values
from rankguard.launcher.config.flags import FLAGS, Flag, canonical, suggestion
from rankguard.launcher.config.sources.settings import Setting, ValueSource, read_setting

MAX_BYTES = 64 << 10
_LIST_PARSERS = (values.ranks, values.signals, torchrun_values.phrases, torchrun_values.streams)
_MAX_DEPTH = 3  # a map of lists
_MAX_ALIAS_LENGTH = 255


def read_config(path: Path) -> dict[str, Setting]:
    try:
        data = read_file(path, MAX_BYTES)
        root = _ShallowLoader(data).root()
    except ValueError as problem:
        raise UsageError(f"--config={path} {problem}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"--config={path} is not valid YAML: {describe_error(error, data)}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"--config={path} must hold lines such as `worker_num: 4`, with a space after the colon")
    settings: dict[str, Setting] = {}
    seen = set()
    for key, node in root.value:
        line = key.start_mark.line + 1
        try:
            flag = _flag_for(key)
            if flag in seen:
                raise ValueError(f"{flag.name} is given twice")
            seen.add(flag)
            text = _as_typed(flag, _plain(node))
        except ValueError as problem:
            raise UsageError(f"--config={path}, line {line}: {problem}") from None
        if text:
            settings[flag.name] = read_setting(flag, text, ValueSource.FILE, f"--config={path}, line {line}")
    return settings


class _ShallowLoader(Loader):
    """Refuses deep nesting and large aliases as it reads, which bounds the work."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        event: Any = self.peek_event()
        line = event.start_mark.line + 1
        if self._depth > _MAX_DEPTH:
            raise ValueError(f"is nested deeper than any option needs, at line {line}")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        is_short = isinstance(node, yaml.ScalarNode) and len(node.value) <= _MAX_ALIAS_LENGTH
        if isinstance(event, yaml.AliasEvent) and not is_short:
            raise ValueError(f"has an alias of more than one short value, at line {line}")
        return node


def _flag_for(key: yaml.Node) -> Flag:
    name = canonical(key.value.strip()) if isinstance(key, yaml.ScalarNode) else "?"
    if name == "config":
        raise ValueError("a config file cannot name another")
    if name not in FLAGS:
        raise ValueError(f"unknown key {name[:60]!r}; {suggestion(name, '')}")
    return FLAGS[name]


def _plain(node: yaml.Node) -> Any:
    if not node.tag.startswith(TAG_PREFIX) or "python" in node.tag:
        raise ValueError(f"the tag {node.tag} means nothing here")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        items = {str(_plain(key)): _plain(item) for key, item in node.value}
        if len(items) < len(node.value):
            raise ValueError("a key is given twice")
        return items
    return "" if node.tag == NULL_TAG else node.value.strip("\n")


def _as_typed(flag: Flag, value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and "JSON" in flag.metavar:
        return json.dumps(value)
    if isinstance(value, dict) and flag.parse in (torchrun_values.streams, torchrun_values.rendezvous_wait):
        joint = ":" if flag.parse is torchrun_values.streams else "="
        return ",".join(f"{key}{joint}{item}" for key, item in value.items())
    listed = flag.repeats or flag.parse in _LIST_PARSERS
    if isinstance(value, list) and listed and all(isinstance(item, str) for item in value):
        return ",".join(item.replace(",", ",,") if flag.parse is torchrun_values.phrases else item for item in value)
    raise ValueError(
        f"{flag.name} takes {flag.metavar or 'true or false'}, not this list or map; quote it if it is text"
    )
