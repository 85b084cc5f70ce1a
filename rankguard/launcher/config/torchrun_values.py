"""Parsers for the values that only torchrun's options take. `values.py` says how a parser works."""

import re
from dataclasses import dataclass

from rankguard.launcher.config.values import duration, whole_number

_TIMEOUT_KEYS = ("timeout", "join_timeout")
# These tune torchrun's own rendezvous, for which the controller stands in.
_IGNORED_RENDEZVOUS_KEYS = (
    *("last_call_timeout", "close_timeout", "read_timeout", "heartbeat_timeout"),
    *("keep_alive_interval", "keep_alive_max_attempt", "is_host", "use_libuv"),
)


def phrases(text: str) -> list[str]:
    """Separated by commas; two commas are one that belongs to the phrase."""
    return [phrase.replace(",,", ",") for phrase in re.findall(r"(?:[^,]|,,)+", text)]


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


def rendezvous_wait(text: str) -> float | None:
    """The one setting of --rdzv_conf that matters here: how long to wait for arrivals."""
    waits = []
    for item in filter(None, map(str.strip, text.split(","))):
        key, _, value = map(str.strip, item.partition("="))
        if not (key and value):
            raise ValueError(f"has {item!r}, which is not KEY=VALUE")
        if key in _TIMEOUT_KEYS:
            try:
                waits.append(duration(value))
            except ValueError as problem:
                raise ValueError(f"has a {key} that {problem}") from None
        elif key not in _IGNORED_RENDEZVOUS_KEYS and (key, value) != ("store_type", "tcp"):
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
