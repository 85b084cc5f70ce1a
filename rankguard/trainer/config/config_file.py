"""A config file as plain data. Keys are always text, and `1e-3` is a number."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.cyaml import CParser  # type: ignore[attr-defined]
from yaml.resolver import Resolver

from rankguard.trainer.errors import ConfigError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1 << 20, 100_000, 32
_TAG = "tag:yaml.org,2002:"
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"


def read_config(path: Path) -> Any:
    try:
        if path.exists() and not path.is_file():  # a replaced worker may have to read it again
            raise ConfigError("is not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"is over the limit of {MAX_BYTES:,} bytes")
    try:
        return json.loads(data, object_pairs_hook=_unique) if path.suffix.lower() == ".json" else _Loader(data).read()
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ConfigError:
        raise
    except (yaml.reader.ReaderError, UnicodeError) as error:
        raise ConfigError(f"is not text ({str(error).splitlines()[0]}); save it as UTF-8") from None
    except (yaml.MarkedYAMLError, ValueError) as error:
        pasted = "; it holds no-break spaces, as text from a web page does" * ("\xa0".encode() in data)
        raise ConfigError(f"cannot be parsed: {_in_one_line(error)}{pasted}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ConfigError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return members


def _in_one_line(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {', '.join(filter(None, [error.context, error.problem]))}"
    return str(error)


class _Loader(Composer, CParser, SafeConstructor, Resolver):
    """Numbers are as in YAML 1.2: PyYAML's own take `1e-3` for text, `010` for 8 and `1:30` for 90."""

    yaml_implicit_resolvers: ClassVar[dict[str, list[tuple[str, re.Pattern[str]]]]] = {  # type: ignore[misc]
        first: [entry for entry in entries if entry[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, entries in Resolver.yaml_implicit_resolvers.items()
    }

    def __init__(self, data: bytes) -> None:
        CParser.__init__(self, data)
        Composer.__init__(self)
        SafeConstructor.__init__(self)
        Resolver.__init__(self)
        self._values = 0

    def read(self) -> Any:
        roots = [root for root in iter(self.get_node, None) if root.tag != f"{_TAG}null"]
        if len(roots) > 1:
            raise ConfigError("holds more than one document, parted by ---")
        for root in roots:
            self._vet(root, depth=0)
        return self.construct_document(roots[0]) if roots else {}

    def get_node(self) -> Any:
        return super().get_node() if self.check_node() else None

    def _vet(self, node: yaml.Node, depth: int) -> None:
        """Aliases count as often as they are used."""
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise ConfigError(_TOO_DEEP if depth > MAX_DEPTH else f"holds more than {MAX_VALUES:,} values")
        if node.tag.removeprefix(_TAG) not in ("str", "map", "seq") and node.tag != self._implied_tag(node):
            raise ConfigError(f"line {node.start_mark.line + 1}: the tag {node.tag} means nothing here")
        if isinstance(node, yaml.SequenceNode):
            for member in node.value:
                self._vet(member, depth + 1)
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, member in node.value:
                place = f"line {key.start_mark.line + 1}"
                if not isinstance(key, yaml.ScalarNode):
                    raise ConfigError(f"{place}: a key must be a name")
                if key.value in seen:
                    raise ConfigError(f"{place}: the key {key.value!r} is given twice")
                seen.add(key.value)
                key.tag = key.tag if key.tag == f"{_TAG}merge" else f"{_TAG}str"
                self._vet(member, depth + 1)

    def _implied_tag(self, node: yaml.Node) -> Any:
        return self.resolve(type(node), node.value, (True, False))  # type: ignore[no-untyped-call]


_DIGITS = "[0-9][0-9_]*"
_FLOAT = rf"[-+]?(({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))$"
for _kind, _pattern in (("int", rf"[-+]?{_DIGITS}$"), ("float", _FLOAT)):
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(_pattern), "-+.0123456789")
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value.replace("_", "")))
