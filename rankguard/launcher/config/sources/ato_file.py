"""ATO's file: faults and steps, added up over launches, under MindSpore's names."""

import json
from collections.abc import Callable
from pathlib import Path

from rankguard.common.files import read_file
from rankguard.errors import UsageError
from rankguard.launcher.config.json_input import json_object
from rankguard.proto import control_pb2 as pb

_MAX_BYTES = 1 << 20
_KEYS = ("failure_count", "total_steps")


def read_history(path: Path) -> pb.AtoCounts:
    if not path.exists():
        return pb.AtoCounts()
    try:
        document = json_object(read_file(path, _MAX_BYTES))
        faults, steps = (document.get(key, 0) for key in _KEYS)
        if not all(type(number) is int and 0 <= number < 2**60 for number in (faults, steps)):
            raise ValueError(f"must hold whole numbers as {' and '.join(_KEYS)}")
    except ValueError as problem:
        raise UsageError(f"ATO_PATH: {path} {problem}") from None
    return pb.AtoCounts(faults=faults, steps=steps)


def write_history(path: Path, ato_counts: pb.AtoCounts, warn: Callable[[str], None]) -> None:
    draft = path.with_name(f".{path.name}.partial")
    try:
        others = json_object(read_file(path, _MAX_BYTES)) if path.exists() else {}
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(others | dict(zip(_KEYS, (ato_counts.faults, ato_counts.steps), strict=True))))
        draft.replace(path)
    except (OSError, ValueError) as error:
        warn(f"cannot write ATO_PATH: {error}")
