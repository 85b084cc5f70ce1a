"""Parses the modes, which switch kinds of recovery on, from RANKGUARD_MODES or MindSpore's MS_ENABLE_TFT.

docs/faults.md spells out their acronyms.
"""

import contextlib
import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from rankguard.common.paths import refuse_url
from rankguard.common.quantities import parse_count
from rankguard.errors import UsageError

VARIABLES = ("RANKGUARD_MODES", "MS_ENABLE_TFT")
MODES = ("TTP", "UCE", "HCCE", "ARF", "TRE", "TSP", "RSC", "ATO")
_IMPLIED = {"UCE": ("TTP",), "ARF": ("TTP", "RSC")}

# Each key's values, as a pattern and in words.
_VALUES = {
    **dict.fromkeys(MODES, (r"[01]", "0 or 1")),
    "TRE": (r"[012]", "0, 1 or 2"),
    "TRE_SNAPSHOT_STEPS": (r"[1-9][0-9]*", "a whole number above 0"),
    "ATO_THRESHOLD": (r"[1-9][0-9]+", "a whole number from 10 up"),
    "ATO_PATH": (r".+\.json", "a path that ends in .json"),
}
_COUNTS = ("TRE_SNAPSHOT_STEPS", "ATO_THRESHOLD")


@dataclass(frozen=True)
class Modes:
    enabled: tuple[str, ...]
    origin: str
    items: Mapping[str, str] = field(default_factory=dict)  # as the variable has them, with counts written out

    def __str__(self) -> str:
        return f"{', '.join(self.enabled) or 'none'} ({self.origin})"


def modes_from(environment: Mapping[str, str]) -> Modes:
    """The first of the two variables that is set names the modes; with neither, all are on."""
    for variable in VARIABLES:
        if text := environment.get(variable, "").strip():
            try:
                settings = _parse(text)
            except ValueError as problem:
                raise UsageError(f"{variable}: {problem}") from None
            named = {mode for mode in MODES if settings.get(mode, "0") != "0"}
            implied = {other for mode in named for other in _IMPLIED.get(mode, ())}
            return Modes(tuple(mode for mode in MODES if mode in named | implied), f"from {variable}", settings)
    return Modes(MODES, "the default")


def _parse(text: str) -> dict[str, str]:
    if text.startswith("{") != text.endswith("}"):
        raise ValueError(f"the braces in {text!r} do not match")
    settings: dict[str, str] = {}
    for item in filter(None, map(str.strip, text.removeprefix("{").removesuffix("}").split(","))):
        key, colon, value = map(str.strip, item.partition(":"))
        if not colon:
            raise ValueError(f"{item!r} is not KEY:VALUE, as in ARF:1")
        if key not in _VALUES:
            close = difflib.get_close_matches(key.upper(), _VALUES, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(_VALUES)}"
            raise ValueError(f"unknown key in {item!r}; {advice}")
        if key == "ATO_PATH":
            refuse_url(value, item)
        if key in _COUNTS:
            with contextlib.suppress(ValueError):  # the pattern refuses it
                value = str(parse_count(value))
        pattern, wanted = _VALUES[key]
        if not re.fullmatch(pattern, value):
            raise ValueError(f"bad value in {item!r}; {key} takes {wanted}")
        if key in settings:
            raise ValueError(f"{key} is given twice")
        settings[key] = value
    if settings.get("TRE") == "2" and "TRE_SNAPSHOT_STEPS" not in settings:
        raise ValueError("TRE:2 needs TRE_SNAPSHOT_STEPS, as in {TRE:2,TRE_SNAPSHOT_STEPS:10}")
    for mode, others in _IMPLIED.items():
        for other in others:
            if settings.get(mode) == "1" and settings.get(other) == "0":
                raise ValueError(f"{mode}:1 turns {other} on, which contradicts {other}:0")
    return settings
