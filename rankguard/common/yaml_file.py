"""The YAML loader of the launcher's and the trainer's config files. Each of them adds its own limits."""

import re
from typing import ClassVar

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.cyaml import CParser  # type: ignore[attr-defined]
from yaml.resolver import Resolver

TAG_PREFIX = "tag:yaml.org,2002:"
NULL_TAG = f"{TAG_PREFIX}null"

_DIGITS = "[0-9][0-9_]*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}$")
_FLOAT = re.compile(rf"[-+]?(({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))$")
_NUMBER_STARTS = "-+.0123456789"
_NO_BREAK_SPACE = "\xa0".encode()


class SeveralDocuments(ValueError):
    def __init__(self) -> None:
        super().__init__("holds more than one document, parted by ---")


class Loader(Composer, CParser, SafeConstructor, Resolver):
    """libyaml's parser, which allows tabs where YAML does, under Python's composer, which a subclass can limit.

    Numbers are as in YAML 1.2. PyYAML's own rules take `1e-3` for text, `010` for 8 and `1:30` for 90.
    """

    yaml_implicit_resolvers: ClassVar[dict[str | None, list[tuple[str, re.Pattern[str]]]]] = {  # type: ignore[misc]
        first: [entry for entry in entries if entry[0].removeprefix(TAG_PREFIX) in ("bool", "null", "merge")]
        for first, entries in Resolver.yaml_implicit_resolvers.items()
    }

    def __init__(self, data: bytes) -> None:
        CParser.__init__(self, data)
        Composer.__init__(self)
        SafeConstructor.__init__(self)
        Resolver.__init__(self)

    def root(self) -> yaml.Node | None:
        """The one document that is not empty, if there is any."""
        roots = []
        while self.check_node():
            node = self.get_node()
            if node is not None and node.tag != NULL_TAG:
                roots.append(node)
        if len(roots) > 1:
            raise SeveralDocuments
        return roots[0] if roots else None


Loader.add_implicit_resolver(f"{TAG_PREFIX}int", _INTEGER, _NUMBER_STARTS)
Loader.add_implicit_resolver(f"{TAG_PREFIX}float", _FLOAT, _NUMBER_STARTS)
Loader.add_constructor(f"{TAG_PREFIX}int", lambda _, node: int(node.value.replace("_", "")))


def describe_error(error: Exception, data: bytes) -> str:
    """In one line, why `data` could not be parsed."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        text = f"line {error.problem_mark.line + 1}: {', '.join(filter(None, [error.context, error.problem]))}"
    elif isinstance(error, yaml.YAMLError):
        text = f"{str(error).splitlines()[0]}; save it as UTF-8"
    else:
        text = str(error)
    if _NO_BREAK_SPACE in data:
        text += "; it holds no-break spaces, as text from a web page does"
    return text
