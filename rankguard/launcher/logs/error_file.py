"""The file that torch's `@record` writes to TORCHELASTIC_ERROR_FILE."""

import contextlib
import json
import time
from dataclasses import dataclass
from pathlib import Path

from rankguard.common.files import read_file
from rankguard.faults.exits import from_record
from rankguard.launcher.config.json_input import json_object
from rankguard.proto import control_pb2 as pb

_MAX_BYTES = 4 << 20


@dataclass(frozen=True)
class ErrorRecord:
    fault: pb.Fault
    written: int  # the file's own time, in nanoseconds: the one inside it is whole seconds, and ties


def read_record(path: Path) -> ErrorRecord | None:
    """None if there is no such file, or it is not whole."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        message = json_object(read_file(path, _MAX_BYTES))["message"]
        if isinstance(message, str):
            message = {"message": message}
        stack = message.get("extraInfo", {}).get("py_callstack", "")
        return ErrorRecord(from_record(str(message["message"]), str(stack)), path.stat().st_mtime_ns)
    return None


def write_record(path: Path, fault: pb.Fault, exit_code: int) -> None:
    """For a scheduler that gave the launcher an error file of its own."""
    extra = {"py_callstack": fault.details, "timestamp": str(int(time.time()))}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"message": {"message": fault.message, "extraInfo": extra, "errorCode": exit_code}}))
