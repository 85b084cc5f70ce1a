"""Parsers for the values of options. Each parser gets text, and raises ValueError with what is wrong."""

import contextlib
import math
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rankguard.common.paths import refuse_url
from rankguard.common.quantities import parse_count, parse_duration
from rankguard.faults.kinds import INJECTABLE, FaultKind
from rankguard.proto import control_pb2 as pb

_INJECT_ALIASES: dict[str, str] = {"kill": FaultKind.EXIT, "link": FaultKind.COMMUNICATION}
TRUTHS = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
_LARGEST = 2**31 - 1
_LAST_PORT = 65535
_UNCATCHABLE = ("SIGKILL", "SIGSTOP")
_RESERVED = ("SIGCHLD", "SIGCONT", "SIGTSTP", "SIGPIPE")


def whole_number(low: int, high: int = _LARGEST) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if low <= (number := parse_count(text)) <= high:
                return number
        raise ValueError(f"is not a whole number from {low} {'up' if high == _LARGEST else f'to {high}'}")

    return parse


def port(text: str) -> int:
    if re.fullmatch(r"\+?[0-9]{1,10}", text.strip()) and int(text) <= _LAST_PORT:
        return int(text)
    raise ValueError(f"is not a whole number from 0 to {_LAST_PORT}")


def duration(text: str) -> float:
    """In seconds."""
    if (seconds := parse_duration(text)) < 0:
        raise ValueError("is negative")
    return seconds


@dataclass(frozen=True)
class Period:
    """With all of these 0, never."""

    steps: int = 0
    seconds: float = 0.0
    auto: bool = False


def period(text: str) -> Period:
    lowered = text.strip().lower()
    if lowered in ("auto", "off"):
        return Period(auto=lowered == "auto")
    if re.fullmatch(r"[0-9.]+ *M", text.strip()):
        raise ValueError("could be minutes or millions of steps; write 1m for a minute, or 1000k for a million")
    has_time_unit = lowered[-1:].isalpha() and not lowered.endswith("k")
    try:
        return Period(seconds=duration(text)) if has_time_unit else Period(steps=whole_number(0)(text))
    except ValueError:
        raise ValueError("is not a number of steps such as 500 or 10k, a duration such as 10m, auto or off") from None


def factor(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1 < (number := float(text)) < math.inf:
            return number
    raise ValueError("is not a number above 1")


def truth(text: str) -> bool:
    if (value := TRUTHS.get(text.strip().lower())) is None:
        raise ValueError("is neither True nor False")
    return value


def switch(text: str) -> bool:
    """PET_* variables hold a switch as any integer."""
    return bool(int(text)) if text.strip().isdecimal() else truth(text)


def word(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("is empty" if not text.strip() else "holds a character that cannot be printed")
    return text.strip()


def command(text: str) -> str | None:
    if "\0" in text:
        raise ValueError("holds a null character")
    return text.strip() or None


def word_if_any(text: str) -> str | None:
    return word(text) if text else None


def path(text: str) -> Path | None:
    if "\0" in text:
        raise ValueError("holds a null character")
    refuse_url(text)
    try:
        return Path(text).expanduser().absolute() if text else None
    except RuntimeError:
        raise ValueError("names the home of an unknown user") from None


def file_stem(text: str) -> str:
    if "/" in word(text):
        raise ValueError("must be a name with no folder; --log_dir sets the folder")
    return text.strip()


def one_of(*choices: str, otherwise: str = "") -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip() not in choices:
            raise ValueError(f"{otherwise}use {' or '.join(choices)}" if otherwise else f"is not {_either(choices)}")
        return text.strip()

    return parse


def names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def ranks(text: str) -> frozenset[int] | None:
    """None for all."""
    if text.strip() in ("-1", ""):
        return None
    if not all(re.fullmatch(r"[0-9]{1,9}", item) for item in names(text) or [text]):
        raise ValueError("is not a list of ranks, as in 0,3")
    return frozenset(map(int, names(text)))


def step_ranges(text: str) -> list[range]:
    found = []
    for item in names(text) or [text]:
        try:
            start, stop = map(whole_number(0), item.split(":"))
        except ValueError:
            raise ValueError("is not a range of steps, as in 200:250") from None
        if stop <= start:
            raise ValueError(f"is empty, since A:B ends before B; for step {start} alone, give {start}:{start + 1}")
        found.append(range(start, stop))
    return found


def endpoint(text: str) -> tuple[str, int] | None:
    """A host and a port, which is 0 if none is named."""
    if not text.strip():
        return None
    if found := re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+)(?::([0-9]{1,5}))?", text.strip()):
        return found[1], port(found[2] or "0")
    raise ValueError("is not HOST or HOST:PORT; an IPv6 address goes in brackets")


def signals(text: str) -> tuple[signal.Signals, ...]:
    found = []
    for name in names(text):
        full_name = "SIG" + name.upper().removeprefix("SIG")  # Slurm and kill leave the prefix out
        if (number := signal.Signals.__members__.get(full_name)) is None:
            raise ValueError(f"has {name!r}, which is not a signal's name, as in SIGTERM")
        if number.name in _UNCATCHABLE:
            raise ValueError(f"has {name}, which cannot be caught")
        if number.name in _RESERVED:
            raise ValueError(f"has {name}, which ends no job")
        found.append(number)
    return tuple(found)


def injections(text: str) -> list[pb.Injection]:
    found = []
    for item in names(text) or [text]:
        kind, *numbers = item.split(":")
        kind = _INJECT_ALIASES.get(kind, kind)
        try:
            rank, step = map(whole_number(0), numbers)
        except ValueError:
            raise ValueError("is not KIND:RANK:STEP, as in exit:2:30") from None
        if kind not in INJECTABLE:
            raise ValueError(f"has an unknown kind; the kinds are {', '.join(INJECTABLE)}")
        found.append(pb.Injection(kind=kind, rank=rank, step=step))
    return found


def _either(choices: tuple[str, ...]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"
