"""Turns an exception into a Fault message."""

import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rankguard.errors import BadResultOnAllRanks, Corruption, UsageError
from rankguard.faults.error_patterns import AFTER_LOST_LINK, PATTERNS, UNKNOWN, ErrorPattern, without_frames
from rankguard.faults.error_places import by_place
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb

PACKAGE_PATH = str(Path(__file__).parent.parent) + "/"
_MESSAGE_CHARACTERS = 600
_OWN_MESSAGE_CHARACTERS = 2000  # of our own exceptions, which end in advice
_TEXT_CHARACTERS = 20_000
_NEVER_RETRIED = ("SyntaxError", "IndentationError", "TabError", "ModuleNotFoundError")


def compile_patterns() -> None:
    """Call it ahead of time, so that the first fault need not wait while they are compiled."""
    match([""])


def match(texts: Iterable[str]) -> ErrorPattern | None:
    """The best pattern for the texts of an exception chain, which come innermost first."""
    patterns = [pattern for text in texts for pattern in PATTERNS if pattern.matches(text[:_TEXT_CHARACTERS])]
    return min(patterns, key=lambda pattern: pattern.generic, default=None)


def may_come_from_elsewhere(fault: pb.Fault) -> bool:
    """Whether it may be only the effect of another rank's fault."""
    return fault.kind == FaultKind.COMMUNICATION or fault.secondary


def from_exception(error: BaseException, group_is_broken: Callable[[], bool] = bool) -> pb.Fault:
    """An error that is not known by its type or its text is classified by where and when it was raised."""
    if isinstance(error, UsageError):
        return pb.Fault(
            kind=FaultKind.USER,
            message=clip(str(error), _OWN_MESSAGE_CHARACTERS),
            details=_user_stack(error),
            final=True,
        )
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else f"1, after printing: {error.code}"
        return fault_from(ErrorPattern(FaultKind.EXIT, (), sticky=True), f"exited with code {code}", _user_stack(error))
    if isinstance(error, Corruption):
        return pb.Fault(
            kind=FaultKind.RESULT,
            message=clip(str(error), _OWN_MESSAGE_CHARACTERS),
            bad_state=True,
            culprit_unknown=error.culprit_unknown,
        )
    if isinstance(error, BadResultOnAllRanks):
        return pb.Fault(kind=FaultKind.RESULT, message=str(error), details=_user_stack(error), culprit_unknown=True)
    pattern, texts = _pattern_of(error)
    matching_text = next((text for text in texts if pattern.fragments and pattern.matches(text)), texts[-1])
    if pattern is UNKNOWN:
        pattern = _by_place_in_chain(error) or (AFTER_LOST_LINK if group_is_broken() else UNKNOWN)
    details = (
        "".join(traceback.format_exception(error)) if pattern.kind == FaultKind.VERSION else _user_traceback(error)
    )
    return fault_from(pattern, matching_text, details, type(error).__name__)


def damages_process(error: BaseException) -> bool:
    """Whether its fault is sticky or the device's. Much cheaper than making the fault, with its traceback."""
    if isinstance(error, UsageError | SystemExit | Corruption | BadResultOnAllRanks):
        return isinstance(error, SystemExit)
    pattern, _ = _pattern_of(error)
    return pattern.sticky or pattern.kind == FaultKind.DEVICE


def _pattern_of(error: BaseException) -> tuple[ErrorPattern, list[str]]:
    links = list(_chain(error))[::-1]
    texts = [without_loader_frames(_describe(link)) for link in links]
    return match(map(_with_base_classes, texts, links)) or UNKNOWN, texts


def _with_base_classes(text: str, error: BaseException) -> str:
    """They count: a user's subclass of ResultError is a bad result."""
    return text + "\n" + " ".join(base.__name__ for base in type(error).__mro__)


def _by_place_in_chain(error: BaseException) -> ErrorPattern | None:
    for link in _chain(error):
        text = _with_base_classes(_describe(link)[:_TEXT_CHARACTERS], link)
        if pattern := by_place(text, traceback.extract_tb(link.__traceback__)):
            return pattern
    return None


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def fault_from(pattern: ErrorPattern, text: str, details: str = "", error_type: str = "") -> pb.Fault:
    return pb.Fault(
        kind=pattern.kind,
        message=clip(" ".join(text[:_TEXT_CHARACTERS].split()), _MESSAGE_CHARACTERS),
        details=clip(details, _TEXT_CHARACTERS, keep_end=True),
        hint=pattern.hint,
        sticky=pattern.sticky,
        final=pattern.final or error_type in _NEVER_RETRIED,
        mistake_at_start=pattern.mistake_at_start,
        secondary=pattern.secondary,
        timed_out=pattern.timed_out,
        error_type=clip(error_type, 100),
    )


def clip(text: str, limit: int, keep_end: bool = False) -> str:
    if len(text) > limit:
        text = "..." + text[-limit:] if keep_end else text[:limit] + "..."
    return text.encode(errors="backslashreplace").decode()  # protobuf refuses lone surrogates


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The exception and its causes, outermost first."""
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
    """The last line of its traceback. Unlike `str()`, that works even if its `__str__` raises."""
    lines = traceback.format_exception_only(error)
    line = lines[-1 - len(getattr(error, "__notes__", ()))]
    return line.removeprefix(f"{type(error).__module__}.").strip()


def without_loader_frames(text: str) -> str:
    """Drops the frames that a loader worker's error carries in its message: they quote source lines."""
    head, marker, frames = text.partition("Original Traceback (most recent call last):")
    return head + without_frames(frames) if marker else text


def _user_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    return traceback.StackSummary.from_list([f for f in stack if not f.filename.startswith(PACKAGE_PATH)])


def _user_stack(error: BaseException) -> str:
    """Where the script made the call that we refused."""
    frames = _user_frames(traceback.extract_tb(error.__traceback__))
    outside_contextlib = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    return clip("".join(traceback.format_list(outside_contextlib[-1:])), _TEXT_CHARACTERS)


def _user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack = _user_frames(link.stack)
        link = link.__cause__ or link.__context__
    return "".join(report.format())
