"""Counts, sizes and durations as text. The parsers serve every flag, variable and file, and raise ValueError."""

import math
import re
from fractions import Fraction

_COUNT = re.compile(r"([-+]?[0-9]{1,20})|([-+]?[0-9]{1,17}(?:\.[0-9]{1,9})?)k")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i?))?b?")
_PART = re.compile(r"([0-9]{1,10}(?:\.[0-9]*)?|\.[0-9]+) *([a-z]+) *")
_UNITS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_UNIT_PAIRS = ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s"))
_LONGEST_SECONDS = 2.0**31 - 1  # as good as for ever, and timers overflow on much more


def parse_count(text: str) -> int:
    """As in 500, 10k or 2.5k. There is no suffix for millions, since 10m is a duration."""
    if found := _COUNT.fullmatch(text.strip().lower()):
        number = Fraction(found[1]) if found[1] else Fraction(found[2]) * 1000
        if number.denominator == 1:
            return int(number)
    raise ValueError("is not a whole number, as in 500 or 10k")


def parse_size(text: str) -> int:
    """In bytes, which is also what a bare number means."""
    if found := _SIZE.fullmatch(text.strip().lower()):
        number, prefix, binary = found.groups()
        unit: int = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
        if size := int(Fraction(number) * unit):
            return size
    raise ValueError("is not a size, as in 500MB or 2GiB")


def parse_duration(text: str) -> float:
    """In seconds, which is also what a bare number means. It may be negative."""
    text = text.strip().lower()
    try:
        seconds = float(text)
    except ValueError:
        seconds = -_with_units(text[1:]) if text.startswith("-") else _with_units(text)
    if not math.isfinite(seconds):
        raise ValueError("is not a duration, as in 90s, 10m or 1h30m")
    return min(seconds, _LONGEST_SECONDS)


def _with_units(text: str) -> float:
    """NaN if it is no duration."""
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text):
        return math.nan
    return sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in parts)


def format_duration(seconds: float) -> str:
    """For people to read, as in 216 ms, 5.43 s and 1 h 20 min."""
    for size, unit, smaller_size, smaller_unit in _UNIT_PAIRS:
        whole, rest = divmod(round(seconds / smaller_size) * smaller_size, size)
        if whole and seconds > size - smaller_size / 120:  # else the smaller units still show it better
            return f"{whole} {unit} {rest // smaller_size} {smaller_unit}" if rest else f"{whole} {unit}"
    if 0 < seconds < 0.001:
        return "<1 ms"
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.3g} s"
