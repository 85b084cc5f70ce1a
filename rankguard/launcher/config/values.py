"""The forms that values take. Each parser gets text, and raises ValueError with what is wrong."""

import contextlib
import json
import math
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankguard.common.paths import refuse_url
from rankguard.common.quantities import parse_count, parse_duration
from rankguard.faults.kinds import INJECTABLE, FaultKind
from rankguard.proto import control_pb2 as pb

MAX_JSON_BYTES = 32 << 20
_INJECT_ALIASES: dict[str, str] = {"kill": FaultKind.EXIT, "link": FaultKind.COMMUNICATION}
_TRUTHS = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
_LARGEST = 2**31 - 1
_LAST_PORT = 65535
_MAX_ID = 1 << 16  # of a CPU or a NUMA node
_WAITS = ("timeout", "join_timeout")
# These tune torchrun's own rendezvous, for which the controller stands in.
_IDLE_RENDEZVOUS_KEYS = (
    *("last_call_timeout", "close_timeout", "read_timeout", "heartbeat_timeout"),
    *("keep_alive_interval", "keep_alive_max_attempt", "is_host", "use_libuv"),
)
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
    if (value := _TRUTHS.get(text.strip().lower())) is None:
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


def phrases(text: str) -> list[str]:
    """Separated by commas; two commas are one that belongs to the phrase."""
    return [phrase.replace(",,", ",") for phrase in re.findall(r"(?:[^,]|,,)+", text)]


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


def node_count(text: str) -> int:
    low, colon, high = text.partition(":")
    bounds = sorted({whole_number(1)(bound) for bound in ([low, high] if colon else [low])})
    if len(bounds) > 1:
        raise ValueError("is an elastic range, which is not supported: a job keeps its size; give one number")
    return bounds[0]


def process_count(text: str) -> int | str:
    if text.strip() in ("auto", "cpu", "gpu", "xpu"):
        return text.strip()
    try:
        return whole_number(1)(text)
    except ValueError as problem:
        raise ValueError(f"{problem}, nor auto, cpu, gpu or xpu") from None


def endpoint(text: str) -> tuple[str, int] | None:
    """A host and a port, which is 0 if none is named."""
    if not text.strip():
        return None
    if found := re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+)(?::([0-9]{1,5}))?", text.strip()):
        return found[1], port(found[2] or "0")
    raise ValueError("is not HOST or HOST:PORT; an IPv6 address goes in brackets")


def rendezvous_wait(text: str) -> float | None:
    """The one setting of --rdzv_conf that matters here: how long to wait for arrivals."""
    waits = []
    for item in filter(None, map(str.strip, text.split(","))):
        key, _, value = map(str.strip, item.partition("="))
        if not (key and value):
            raise ValueError(f"has {item!r}, which is not KEY=VALUE")
        if key in _WAITS:
            waits.append(_inside(key, duration, value))
        elif key not in _IDLE_RENDEZVOUS_KEYS and (key, value) != ("store_type", "tcp"):
            raise ValueError(f"has {item!r}, which is not supported")
    return max(waits, default=None)


@dataclass(frozen=True)
class StreamChoice:
    """A choice of streams for each local rank, as bits: 1 is stdout and 2 is stderr."""

    everyone: int = 0
    by_rank: tuple[tuple[int, int], ...] = ()

    def includes(self, local_rank: int, fd: int) -> bool:
        return bool(dict(self.by_rank).get(local_rank, self.everyone) & fd)


def streams(text: str) -> StreamChoice:
    if text.strip() in ("0", "1", "2", "3"):
        return StreamChoice(int(text))
    pairs = [re.fullmatch(r"\s*([0-9]{1,9})\s*:\s*([0-3])\s*", item) for item in text.split(",")]
    if not all(pairs):
        raise ValueError("is not 0, 1, 2 or 3, nor a list of LOCAL_RANK:STREAMS, as in 0:1,1:2")
    return StreamChoice(by_rank=tuple((int(pair[1]), int(pair[2])) for pair in pairs if pair))


def signals(text: str) -> tuple[signal.Signals, ...]:
    found = []
    for name in names(text):
        if (number := signal.Signals.__members__.get(name.upper())) is None:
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


def id_set(value: object) -> frozenset[int]:
    """CPUs or NUMA nodes, as Linux writes them ("0-3,8"), or a JSON number, or a list of those."""
    ids: set[int] = set()
    for item in ",".join(map(str, value if isinstance(value, list) else [value])).replace(" ", "").split(","):
        span = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", item)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < _MAX_ID:
            raise ValueError(f"has {item[:40]!r}, which is not an id or a range of ids, as in 0-3")
        ids.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return frozenset(ids)


def device_map(text: str) -> bool | dict[str, frozenset[int]]:
    """True, False, or the ids for each of `scheduler` and `deviceN`."""
    if text.strip().lower() in _TRUTHS:
        return truth(text)
    if not text.lstrip().startswith("{"):
        raise ValueError("""is not True, False or JSON such as '{"device0":["0-3"]}'""")
    return {device_key(key): id_set(ids) for key, ids in json_object(text).items()}


def device_map_or_file(text: str) -> bool | dict[str, frozenset[int]] | Path | None:
    return device_map(text) if text.strip().lower() in _TRUTHS or text.lstrip().startswith("{") else path(text)


def device_key(key: str) -> str:
    if not re.fullmatch(r"scheduler|device(0|[1-9][0-9]*)", key):
        raise ValueError(f"has the key {key[:40]!r}; the keys are scheduler, device0, device1 and so on")
    return key


def json_object(source: str | bytes) -> dict[str, Any]:
    try:
        document = json.loads(source, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("is not a JSON object")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for key, value in pairs:
        if key in items:
            raise ValueError(f"has the key {key[:40]!r} twice")
        items[key] = value
    return items


def _inside(key: str, parse: Callable[[str], float], text: str) -> float:
    try:
        return parse(text)
    except ValueError as problem:
        raise ValueError(f"has a {key} that {problem}") from None


def _either(choices: tuple[str, ...]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"
