"""Parsers for the CPUs and NUMA nodes that a binding names. `values.py` says how a parser works."""

import re
from pathlib import Path

from rankguard.launcher.config.json_input import json_object
from rankguard.launcher.config.values import TRUTHS, path, truth

_MAX_ID = 1 << 16  # of a CPU or a NUMA node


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
    if text.strip().lower() in TRUTHS:
        return truth(text)
    if not text.lstrip().startswith("{"):
        raise ValueError("""is not True, False or JSON such as '{"device0":["0-3"]}'""")
    return {device_key(key): id_set(ids) for key, ids in json_object(text).items()}


def device_map_or_file(text: str) -> bool | dict[str, frozenset[int]] | Path | None:
    return device_map(text) if text.strip().lower() in TRUTHS or text.lstrip().startswith("{") else path(text)


def device_key(key: str) -> str:
    if not re.fullmatch(r"scheduler|device(0|[1-9][0-9]*)", key):
        raise ValueError(f"has the key {key[:40]!r}; the keys are scheduler, device0, device1 and so on")
    return key
