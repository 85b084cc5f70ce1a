"""Reads why a process ended, from its exit code and its last lines."""

import re
import signal
from collections.abc import Sequence
from itertools import dropwhile, takewhile
from traceback import FrameSummary

from rankguard.faults.classify import PACKAGE_PATH, fault_from, match, signal_name, without_loader_frames
from rankguard.faults.error_patterns import UNKNOWN, ErrorPattern, without_frames
from rankguard.faults.error_places import by_place
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb

_EXIT = ErrorPattern(FaultKind.EXIT, ())
_ABORT = ErrorPattern(FaultKind.EXIT, (), secondary=True)  # libraries abort when a peer is lost
_OUT_OF_MEMORY = ErrorPattern(
    FaultKind.MEMORY, (), "raise the job's memory limit, or use a smaller batch or fewer loader workers"
)
_SIGNAL_HINTS: dict[int, str] = {
    signal.SIGKILL: "if nobody killed it, look for the out-of-memory killer in the kernel log",
    signal.SIGBUS: "shared memory may be full, or a mapped file was truncated",
}
_SIGNAL_BY_SHELL_CODE = {
    128 + number: number for number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
}
_LAST_LINES = 10
_MESSAGE_LINES = 8  # beyond that, what follows an exception may be other output
_OUTERMOST = re.compile(r", in (<module>|_run_module_as_main)$")
_LOADER_DIED = ErrorPattern(
    FaultKind.USER, (), "a loader's worker process has probably died, most often for lack of host memory"
)
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")  # added by torch's excepthook
_GROUP_MARGIN = re.compile(r"^  [|+] ")  # of an ExceptionGroup
_NOISE = re.compile(r"(\[rank\d+\]:)?\[[WI]\d+ |\S+:\d+: \w*Warning: |  warnings\.warn\(|\S+: line \d+: +\d+ [A-Z]")
_FRAME = re.compile(r'^  File "(.*)", line \d+, in (.*)(?:\n    (.*))?', re.MULTILINE)
_CRASH_DUMP = "Fatal Python error: "
_PYTEST_TOTALS = re.compile(r"\b\d+ (failed|errors?)\b.* in [\d.]+s")
_PYTEST_TEST = re.compile(r"(?:FAILED|ERROR) (.+?)(?: - (.*))?$")


def fatal_signal(code: int) -> int | None:
    return -code if code < 0 else _SIGNAL_BY_SHELL_CODE.get(code)


def out_of_memory() -> pb.Fault:
    return fault_from(
        _OUT_OF_MEMORY, "was killed by SIGKILL from the out-of-memory (OOM) killer, as its cgroup confirms"
    )


def ended_before_memory_limit() -> pb.Fault:
    return fault_from(_OUT_OF_MEMORY, "was killed by the launcher as the largest process, just before the memory limit")


def from_record(message: str, stack: str) -> pb.Fault:
    """From the error file that torch's `@record` wrote."""
    return _raised(message, stack, f"{message}\n{stack}")


def from_last_output(stderr: Sequence[str], stdout: Sequence[str]) -> pb.Fault | None:
    """The error of a process that has not exited yet. It may print a traceback and go on, so that must be uncaught."""
    return _from_pytest(stdout) or _from_traceback([line for line in stderr if _RANK_PREFIX.match(line)])


def from_exit(code: int, stderr: Sequence[str], stdout: Sequence[str] = ()) -> pb.Fault:
    """`code` is negative for a signal."""
    lines = [line for line in stderr if not _NOISE.match(line)]
    if number := fatal_signal(code):
        shell = f" (exit code {code})" if code > 0 else ""
        return _from_signal(number, f"was killed by {signal_name(number)}{shell}", lines)
    if code and (fault := _from_pytest(stdout) or _from_traceback(lines)):
        return fault
    last = list(lines or stdout)[-_LAST_LINES:]
    if not (code and last):
        return fault_from(_EXIT, f"exited with code {code}", "\n".join(last))
    # A script may catch its errors, print them and exit.
    known = match([*reversed(lines[-3:]), *reversed(stdout[-3:])])
    if known and known.kind == FaultKind.COMMUNICATION:
        pattern = known
    else:
        pattern = ErrorPattern(FaultKind.EXIT, (), known.hint if known else "")
    return fault_from(pattern, f"exited with code {code}, after printing: {last[-1]}", "\n".join(last))


def _from_signal(number: int, message: str, stderr: list[str]) -> pb.Fault:
    if number == signal.SIGKILL:
        return fault_from(ErrorPattern(FaultKind.EXIT, (), _SIGNAL_HINTS[number]), message)
    before, stack = _split_crash_dump(stderr)
    details = "\n".join(before[-4:] + stack if stack else before[-_LAST_LINES:])
    if number != signal.SIGABRT:
        return fault_from(ErrorPattern(FaultKind.EXIT, (), _SIGNAL_HINTS.get(number, "")), message, details)
    thrown = [index for index, line in enumerate(before) if "what():" in line]
    reason = "\n".join(before[thrown[-1] :]).partition("what():")[2] if thrown else "".join(before[-1:])
    pattern = match([reason, *reversed(before[-_LAST_LINES:])])
    reason = reason.partition("\nException raised from")[0].strip()
    if pattern is None:
        pattern = _EXIT if thrown else _ABORT
    return fault_from(pattern, f"{message}: {reason}" if reason else message, details)


def _split_crash_dump(stderr: list[str]) -> tuple[list[str], list[str]]:
    """The lines before faulthandler's last dump, and the stack in it of the thread that crashed."""
    starts = [index for index, line in enumerate(stderr) if line.startswith(_CRASH_DUMP)]
    if not starts:
        return stderr, []
    thread = list(dropwhile(lambda line: not line.startswith(("Current thread", "Stack (")), stderr[starts[-1] :]))
    frames = takewhile(lambda line: line.startswith(" ") and f"{PACKAGE_PATH}launcher/" not in line, thread[1:])
    return stderr[: starts[-1]], thread[:1] + list(frames)[:_LAST_LINES]


def _from_traceback(stderr: Sequence[str]) -> pb.Fault | None:
    prefixed = [index for index, line in enumerate(stderr) if _RANK_PREFIX.match(line) and "Traceback (" in line]
    if prefixed:  # then other lines are no part of it
        stderr = [line for line in stderr[prefixed[0] :] if _RANK_PREFIX.match(line)]
    lines = [_GROUP_MARGIN.sub("", _RANK_PREFIX.sub("", line)) for line in stderr if not _NOISE.match(line)]
    # What goes wrong in the interpreter's shutdown is printed after the cause.
    lines = list(takewhile(lambda line: not line.startswith("Exception ignored "), lines)) or lines
    starts = [index for index, line in enumerate(lines) if line.startswith(("Traceback (", "Exception Group Trace"))]
    frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
    if not frames:
        return None
    block = lines[starts[-1] if starts else frames[0] :]
    after = list(dropwhile(lambda line: line.startswith(" "), block[1:]))
    # A traceback that was logged begins where it was caught. If more was printed since, it is not the cause.
    uncaught = prefixed or not starts or _OUTERMOST.search("".join(block[1:2]))
    if not after or (len(after) > 1 and not uncaught):
        return None
    text = "\n".join(after if prefixed or len(after) <= _MESSAGE_LINES else [after[0], "...", after[-1]])
    # The links of a chain, whose causes come first.
    first = len(starts) - 1
    while first > 0 and lines[starts[first] - 1].startswith(("During handling of", "The above exception was")):
        first -= 1
    chain = "\n".join(lines[starts[first] :]) if starts else text
    return _raised(text, "\n".join(block), chain)


def _from_pytest(stdout: Sequence[str]) -> pb.Fault | None:
    if not any(map(_PYTEST_TOTALS.search, stdout[-3:])):
        return None
    summary = dropwhile(lambda line: "short test summary" not in line, stdout)
    test = next(filter(None, map(_PYTEST_TEST.match, summary)), None)
    start = next((index for index, line in enumerate(stdout) if line.startswith("E  ")), len(stdout))
    errors = list(takewhile(lambda line: line.startswith("E"), stdout[start:]))
    text = "\n".join(line[1:].strip() for line in errors) or (test and test[2]) or stdout[-1].strip("= ")
    details = "\n".join([*stdout[max(start - 5, 0) : start], *errors] if errors else stdout[-_LAST_LINES:])
    return fault_from(match([text]) or UNKNOWN, f"{test[1]}: {text}" if test else text, details, "pytest")


def _raised(text: str, details: str, chain: str) -> pb.Fault:
    """`chain` has the tracebacks of the exception and of its causes."""
    lost_loader = "/torch/utils/data/dataloader.py" in details and "/multiprocessing/connection.py" in details
    pattern = match([without_frames(chain)]) or _by_place_in(chain) or (_LOADER_DIED if lost_loader else UNKNOWN)
    return fault_from(pattern, without_loader_frames(text), details, re.split(r"[:\s]", text.strip())[0])


def _by_place_in(chain: str) -> ErrorPattern | None:
    for link in chain.split("Traceback (most recent call last):"):
        found = _FRAME.findall(link)
        frames = [FrameSummary(file, None, name, lookup_line=False, line=line) for file, name, line in found]
        if pattern := by_place(without_frames(link).strip(), frames):
            return pattern
    return None
