"""Turns an exception into a Fault message."""

import signal
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from rankguard.errors import BadResultOnAllRanks, Corruption, UsageError
from rankguard.faults.error_patterns import ROWS, UNKNOWN, Row
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb

PACKAGE_PATH = str(Path(__file__).parent.parent) + "/"
_MESSAGE_CHARACTERS = 600
_TEXT_CHARACTERS = 20_000
_NEVER_RETRIED = ("SyntaxError", "IndentationError", "TabError", "ModuleNotFoundError")


def compile_patterns() -> None:
    """Spares the first fault the compiling of the table's patterns."""
    match([""])


def match(texts: Iterable[str]) -> Row | None:
    """The row for an exception chain's texts, innermost first."""
    rows = [row for text in texts for row in ROWS if row.pattern.search(text[:_TEXT_CHARACTERS])]
    return min(rows, key=lambda row: row.vague, default=None)


def may_come_from_elsewhere(fault: pb.Fault) -> bool:
    """Whether it may be only the effect of another rank's fault."""
    return fault.kind == FaultKind.COMMUNICATION or fault.secondary


def from_exception(error: BaseException) -> pb.Fault:
    if isinstance(error, UsageError):
        return pb.Fault(kind=FaultKind.USER, message=clip(str(error), 2000), details=_user_stack(error), final=True)
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else f"1, after printing: {error.code}"
        return fault_from(Row(FaultKind.EXIT, (), sticky=True), f"exited with code {code}", _user_stack(error))
    if isinstance(error, Corruption):
        return pb.Fault(
            kind=FaultKind.RESULT, message=clip(str(error), 2000), bad_state=True, culprit_unknown=error.culprit_unknown
        )
    if isinstance(error, BadResultOnAllRanks):
        return pb.Fault(kind=FaultKind.RESULT, message=str(error), details=_user_stack(error), culprit_unknown=True)
    row, texts = _row_of(error)
    telling = next((text for text in texts if row.fragments and row.pattern.search(text)), texts[-1])
    return fault_from(row, telling, _user_traceback(error), type(error).__name__)


def damages_process(error: BaseException) -> bool:
    """Whether its fault is sticky or the device's. Much cheaper than making the fault, with its traceback."""
    if isinstance(error, UsageError | SystemExit | Corruption | BadResultOnAllRanks):
        return isinstance(error, SystemExit)
    row, _ = _row_of(error)
    return row.sticky or row.kind == FaultKind.DEVICE


def _row_of(error: BaseException) -> tuple[Row, list[str]]:
    links = list(_chain(error))[::-1]
    texts = [without_loader_frames(_describe(link)) for link in links]
    # Base classes count: a user's subclass of ResultError is a bad result.
    ancestries = (" ".join(base.__name__ for base in type(link).__mro__) for link in links)
    return match(map("\n".join, zip(texts, ancestries, strict=True))) or UNKNOWN, texts


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def fault_from(row: Row, text: str, details: str = "", error_type: str = "") -> pb.Fault:
    return pb.Fault(
        kind=row.kind,
        message=clip(" ".join(text[:_TEXT_CHARACTERS].split()), _MESSAGE_CHARACTERS),
        details=clip(details, _TEXT_CHARACTERS, keep_end=True),
        hint=row.hint,
        sticky=row.sticky,
        final=row.final or error_type in _NEVER_RETRIED,
        mistake_at_start=row.mistake_at_start,
        secondary=row.secondary,
        timed_out=row.timed_out,
        error_type=clip(error_type, 100),
    )


def clip(text: str, limit: int, keep_end: bool = False) -> str:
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


def without_loader_frames(text: str) -> str:
    """Drops the frames that a loader worker's error carries in its message: they quote source lines."""
    head, marker, frames = text.partition("Original Traceback (most recent call last):")
    if not marker:
        return text
    return head + "\n".join(line for line in frames.splitlines() if not line.startswith(" "))


def _user_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    return traceback.StackSummary.from_list([f for f in stack if not f.filename.startswith(PACKAGE_PATH)])


def _user_stack(error: BaseException) -> str:
    """Where the script made the call that we refused."""
    frames = _user_frames(traceback.extract_tb(error.__traceback__))
    ours = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    return clip("".join(traceback.format_list(ours[-1:])), _TEXT_CHARACTERS)


def _user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack = _user_frames(link.stack)
        link = link.__cause__ or link.__context__
    return "".join(report.format())
