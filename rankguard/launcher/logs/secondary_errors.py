"""Keeps the errors that a lost peer causes in other ranks off the console. It stays in their logs."""

import re

from rankguard.faults.classify import match

# When a stop cuts a forming group short, torch logs a C++ stack beside the exception that it raises.
_STORE_ERROR = re.compile(
    rb"^(\[rank\d+\]:)?\[[WE]\d+ [\d:.]+ (TCPStore|socket|ProcessGroupGloo)\.cpp:\d+\].*\n"
    rb"(((Exception raised from|frame #|<omitting).*\n)+\n?)?",
    re.MULTILINE,
)
# torch's excepthook prefixes every line, and writes them all at once.
UNCAUGHT = re.compile(rb"^\[rank\d+\]: Traceback \(.*\n(?:\[rank\d+\]:.*\n)+", re.MULTILINE)
_EXCEPTION_LINE = re.compile(rb"^\[rank\d+\]: (\S.*)", re.MULTILINE)


def without_secondary_errors(stderr: bytes, supervised: bool) -> bytes:
    if supervised and b".cpp:" in stderr:
        stderr = _STORE_ERROR.sub(b"", stderr)
    return UNCAUGHT.sub(_unless_secondary, stderr) if b": Traceback (" in stderr else stderr


def _unless_secondary(found: re.Match[bytes]) -> bytes:
    texts = [line.decode(errors="replace") for line in _EXCEPTION_LINE.findall(found[0])]
    row = match(texts)
    return b"" if row and row.secondary and sum(text.startswith("Traceback (") for text in texts) == 1 else found[0]
