"""Reads the trainer's config file as plain data. Keys are always text, and `1e-3` is a number."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from rankguard.common.files import read_file
from rankguard.common.yaml_file import TAG_PREFIX, Loader, SeveralDocuments, describe_error
from rankguard.trainer.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 32
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"


def read_config(path: Path) -> Any:
    try:
        if path.exists() and not path.is_file():  # a replaced worker may have to read it again
            raise ConfigError("is not a regular file")
        data = read_file(path, MAX_BYTES)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(str(error)) from None
    try:
        if path.suffix.lower() == ".json":
            return json.loads(data, object_pairs_hook=_unique)
        return _CheckingLoader(data).read()
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ConfigError:
        raise
    except SeveralDocuments as error:
        raise ConfigError(str(error)) from None
    except (yaml.reader.ReaderError, UnicodeError) as error:
        raise ConfigError(f"is not text ({str(error).splitlines()[0]}); save it as UTF-8") from None
    except (yaml.MarkedYAMLError, ValueError) as error:
        raise ConfigError(f"cannot be parsed: {describe_error(error, data)}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ConfigError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return members


class _CheckingLoader(Loader):
    """Checks the document's size, tags and keys before it makes any value."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._values = 0

    def read(self) -> Any:
        root = self.root()
        if root is None:
            return {}
        self._check(root, depth=0)
        return self.construct_document(root)

    def _check(self, node: yaml.Node, depth: int) -> None:
        """Aliases count as often as they are used."""
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise ConfigError(_TOO_DEEP if depth > MAX_DEPTH else f"holds more than {MAX_VALUES:,} values")
        if node.tag.removeprefix(TAG_PREFIX) not in ("str", "map", "seq") and node.tag != self._implied_tag(node):
            raise ConfigError(f"line {node.start_mark.line + 1}: the tag {node.tag} means nothing here")
        if isinstance(node, yaml.SequenceNode):
            for member in node.value:
                self._check(member, depth + 1)
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, member in node.value:
                place = f"line {key.start_mark.line + 1}"
                if not isinstance(key, yaml.ScalarNode):
                    raise ConfigError(f"{place}: a key must be a name")
                if key.value in seen:
                    raise ConfigError(f"{place}: the key {key.value!r} is given twice")
                seen.add(key.value)
                if key.tag != f"{TAG_PREFIX}merge":
                    key.tag = f"{TAG_PREFIX}str"
                self._check(member, depth + 1)

    def _implied_tag(self, node: yaml.Node) -> str | None:
        if not isinstance(node, yaml.ScalarNode):
            return None
        return self.resolve(yaml.ScalarNode, node.value, (True, False))
