"""Turns an exception or a process's exit into a Fault message."""

import re
import signal
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.faults.table import ROWS, Row
from rankguard.proto import control_pb2 as pb

PACKAGE_PATH = str(Path(__file__).parent.parent) + "/"
_MESSAGE_CHARACTERS = 600
_TEXT_CHARACTERS = 20_000
_UNKNOWN = Row("user", ())
_EXIT = Row("exit", ())
_NEVER_RETRIED = ("SyntaxError", "IndentationError", "TabError", "ModuleNotFoundError")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")  # added by torch's excepthook
_SIGNAL_HINTS = {
    signal.SIGKILL: "if nobody killed it, look for the out-of-memory killer in the kernel log",
    signal.SIGBUS: "shared memory may be full, or a mapped file was truncated",
}


def match(texts: Iterable[str]) -> Row | None:
    """The row for an exception chain's texts, innermost first."""
    rows = [row for text in texts for row in ROWS if row.pattern.search(text[:_TEXT_CHARACTERS])]
    return min(rows, key=lambda row: row.vague, default=None)


def from_exception(error: BaseException) -> pb.Fault:
    if isinstance(error, UsageError):
        return pb.Fault(kind="user", message=_clip(str(error), 2000), details=_user_stack(error), final=True)
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else f"1, after printing: {error.code}"
        return _fault(Row("exit", (), sticky=True), f"exited with code {code}", _user_stack(error))
    links = list(_chain(error))[::-1]
    texts = [_without_traceback(_describe(link)) for link in links]
    # Base classes count: a user's subclass of ResultError is a bad result.
    ancestries = (" ".join(base.__name__ for base in type(link).__mro__) for link in links)
    row = match(map("\n".join, zip(texts, ancestries, strict=True))) or _UNKNOWN
    telling = next((text for text in texts if row.fragments and row.pattern.search(text)), texts[-1])
    return _fault(row, telling, _user_traceback(error), type(error).__name__)


def from_exit(code: int, stderr: Sequence[str]) -> pb.Fault:
    """`code` is negative for a signal, and `stderr` holds the process's last lines."""
    lines = [_RANK_PREFIX.sub("", line) for line in stderr]
    if code == 1 and (raised := _uncaught_exception(lines)):
        details, text = raised
        return _fault(match([text]) or _UNKNOWN, text, details, text.partition(":")[0])
    if code >= 0:
        said = f", after printing: {lines[-1]}" if lines and code else ""
        return _fault(_EXIT, f"exited with code {code}{said}", "\n".join(lines[-10:]))
    message = f"was killed by {signal_name(-code)}"
    last_words = next((line.partition("what():")[2] for line in reversed(lines) if "what():" in line), "")
    if code == -signal.SIGABRT and last_words:
        return _fault(match([last_words]) or _EXIT, f"{message}: {last_words.strip()}", "\n".join(lines))
    details = "" if code == -signal.SIGKILL else "\n".join(lines)
    return _fault(Row("exit", (), _SIGNAL_HINTS.get(-code, "")), message, details)  # type: ignore[call-overload]


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _fault(row: Row, text: str, details: str, error_type: str = "") -> pb.Fault:
    return pb.Fault(
        kind=row.kind,
        message=_clip(" ".join(text[:_TEXT_CHARACTERS].split()), _MESSAGE_CHARACTERS),
        details=_clip(details, _TEXT_CHARACTERS, keep_end=True),
        hint=row.hint,
        sticky=row.sticky,
        final=row.final or error_type in _NEVER_RETRIED,
        mistake_at_start=row.mistake_at_start,
        echo=row.echo,
        error_type=_clip(error_type, 100),
    )


def _clip(text: str, limit: int, keep_end: bool = False) -> str:
    if len(text) > limit:
        text = "..." + text[-limit:] if keep_end else text[:limit] + "..."
    return text.encode(errors="backslashreplace").decode()  # protobuf refuses lone surrogates


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The exception and what lies behind it, outermost first."""
    seen = set()
    pending: list[object] = [error]
    while pending:
        link = pending.pop()
        if isinstance(link, BaseException) and id(link) not in seen:
            seen.add(id(link))
            yield link
            pending.append(link.__cause__ or link.__context__)
            if isinstance(link, BaseExceptionGroup):
                pending.extend(link.exceptions)
            if type(link).__name__ == "CheckpointException":  # torch's: rank -> (exception, stack)
                pending.extend(failure[0] for failure in getattr(link, "failures", {}).values())


def _describe(error: BaseException) -> str:
    """The exception as Python's last traceback line has it, which survives a `__str__` that raises."""
    *_, line = traceback.format_exception_only(error)[: -len(getattr(error, "__notes__", ())) or None]
    return line.removeprefix(f"{type(error).__module__}.").strip()


def _without_traceback(text: str) -> str:
    """Drops the frames that a loader worker's error carries in its message: they quote source lines."""
    head, marker, frames = text.partition("Original Traceback (most recent call last):")
    if not marker:
        return text
    return head + "\n".join(line for line in frames.splitlines() if not line.startswith(" "))


def _uncaught_exception(lines: Sequence[str]) -> tuple[str, str] | None:
    """The last traceback in some lines of stderr, and the exception's own text."""
    frames = [i for i, line in enumerate(lines) if line.startswith('  File "')]
    if not frames:
        return None
    text = [line for line in lines[frames[-1] :] if not line.startswith(" ")]
    start = max((i for i, line in enumerate(lines) if line.startswith("Traceback (")), default=frames[0])
    return ("\n".join(lines[start:]), "\n".join(text)) if text else None


def _user_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    return traceback.StackSummary.from_list([f for f in stack if not f.filename.startswith(PACKAGE_PATH)])


def _user_stack(error: BaseException) -> str:
    """Where the script made the call that we refused."""
    frames = _user_frames(traceback.extract_tb(error.__traceback__))
    ours = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    return _clip("".join(traceback.format_list(ours[-1:])), _TEXT_CHARACTERS)


def _user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack = _user_frames(link.stack)
        link = link.__cause__ or link.__context__
    return "".join(report.format())
