"""Lays a JobStatus out as lines for a terminal. Text from the job is never read as markup."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from rankguard.cli.status.job_status import IncidentStatus, JobStatus, RankDetails
from rankguard.common.quantities import format_duration
from rankguard.faults.classify import clip
from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import count, name_list, rank_list
from rankguard.launcher.logs.job_log import printable

_STATE_COLOURS = {
    **dict.fromkeys(("training", "running", "finished"), "green"),
    **dict.fromkeys(("failed", "killed", "unreachable", "waiting_for_host"), "red"),
}
_UNUSUAL = {
    "no_host": "no host",
    "died": "died",
    "host_silent": "no word from the host",
    "in_debugger": "stopped in a debugger",
    "frozen": "frozen, or holding the GIL",
    "awaited": "the others wait for it",
    "straggler": "straggler",
    "faulted": "had a fault",
}
_SHORTEST_STALL_SECONDS = 2.0
_STEPS_OF_A_STALL = 3
_MOST_STACKS = 12
_MESSAGE_CHARACTERS = 200


def lines_of(status: JobStatus, now: float) -> list[Text]:
    """Ages count up to `now`, or up to the controller's own time if the status comes from there."""
    now = status.time if status.live else now
    facts = [(label, text) for label, text in _facts(status, now) if text]
    lines = [_headline(status), *(Text.assemble((f"{label:<12}", "dim"), printable(text)) for label, text in facts)]
    for section in (_incidents(status, now), _ranks(status), _stacks(status)):
        if more := list(section):
            lines += [Text(), *more]
    return lines


def _headline(status: JobStatus) -> Text:
    colour = _STATE_COLOURS.get(status.state, "yellow")
    code = "" if status.exit_code is None else f" with exit code {status.exit_code}"
    state = printable(status.state).replace("_", " ").upper()
    detail = f": {status.detail}" if status.detail else ""
    return Text.assemble((state, f"bold {colour}"), code, printable(detail))


def _facts(status: JobStatus, now: float) -> Iterator[tuple[str, str]]:
    if status.world_size:
        yield "Job", _job(status)
    if not status.live:
        date = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(status.time))
        yield "Last event", f"{date}, {_ago(status.time, now)}"
    if not status.groups:
        return
    restarts = f"; {count(status.controller_restarts, 'controller restart')}" if status.controller_restarts else ""
    yield "Generation", f"{status.generation}{restarts}"
    if status.step is not None:
        yield "Step", _step(status, now)
        yield "Goodput", _goodput(status)
        yield "Checkpoint", _checkpoint(status, now)
    yield "Faults", _faults(status)
    if status.inexact:
        yield "NOT EXACT", f"{name_list(status.inexact)} did not come back"


def _job(status: JobStatus) -> str:
    size = f"{status.world_size:,} ranks" if status.world_size > 1 else f"{status.world_size} rank"
    if status.hosts:
        size += f" on {count(status.hosts['working'], 'host')}"
    others = [f"{status.hosts[role]} {role}" for role in ("missing", "spare") if status.hosts.get(role)]
    return ", ".join(filter(None, [status.task, size, *others]))


def _step(status: JobStatus, now: float) -> str:
    parts = [f"{status.step:,}"]
    if status.step_seconds is not None and status.step_time is not None:
        parts.append(f"{format_duration(status.step_seconds)} each")
        stall = max(_SHORTEST_STALL_SECONDS, _STEPS_OF_A_STALL * status.step_seconds)
        if status.live and now - status.step_time > stall:
            parts.append(f"the last {_ago(status.step_time, now)}")
    return ", ".join(parts) + ("" if status.loss is None else f"; loss {status.loss:.4g}")


def _goodput(status: JobStatus) -> str:
    if status.goodput is None:
        return ""
    if status.training_seconds is None or status.lost_seconds is None:
        return f"{status.goodput:.1%}"
    lost = f"{format_duration(status.lost_seconds)} lost" if status.lost_seconds else "nothing lost"
    return f"{status.goodput:.1%}: {lost} in {format_duration(status.training_seconds)}"


def _checkpoint(status: JobStatus, now: float) -> str:
    text = "none"
    if saved := status.checkpoint:
        when = "from an earlier launch" if saved.time is None else _ago(saved.time, now)
        text = f"step {saved.step or 0:,}, {when}, in {saved.path}"
    failed = status.failed_checkpoint_step
    return text if failed is None else f"step {failed:,} was NOT saved; before that, {text}"


def _faults(status: JobStatus) -> str:
    if not status.faults:
        return "none"
    kinds = ", ".join(f"{number:,} {kind}" for kind, number in Counter(status.faults).most_common())
    if not status.recovery_seconds:
        return kinds
    caveat = ", but NOT EXACT" if status.inexact else ""
    return f"{kinds}; {format_duration(status.recovery_seconds)} in recoveries, {_lost(status.steps_lost)}{caveat}"


def _lost(steps: int | None) -> str:
    return "lost steps not known" if steps is None else f"{count(steps, 'step')} lost"


def _incidents(status: JobStatus, now: float) -> Iterator[Text]:
    rows = [
        (
            _ago(incident.time, now),
            f"{incident.kind} +{incident.faults - 1}" if incident.faults > 1 else incident.kind,
            _culprit(incident),
            "" if incident.step is None or status.step is None else f"{incident.step:,}",
            _outcome(incident, status),
            clip(incident.message, _MESSAGE_CHARACTERS),
        )
        for incident in reversed(status.incidents)
    ]
    return _table(("Incident", "Fault", "Culprit", "Step", "Outcome", "Cause"), rows)


def _culprit(incident: IncidentStatus) -> str:
    if incident.rank is None:
        return "not known"
    return f"host {incident.host}" if incident.kind == FaultKind.HOST else f"rank {incident.rank} on {incident.host}"


def _outcome(incident: IncidentStatus, status: JobStatus) -> str:
    if incident.source is None:
        return "recovering" if status.live and status.state != "ending" else "not recovered"
    if incident.seconds is None:
        return "all ranks restarted"
    parts = [format_duration(incident.seconds), "own state" if incident.source == "own" else incident.source]
    if incident.steps_lost != 0:
        parts.append(_lost(incident.steps_lost))
    if incident.exact is False:
        parts.append("NOT EXACT")
    return ", ".join(parts)


def _ranks(status: JobStatus) -> Iterator[Text]:
    rows = [
        (
            str(rank.rank),
            rank.host,
            rank.state or "",
            "" if rank.step is None else f"{rank.step:,}",
            rank.phase or "",
            "" if rank.busy is None else f"{rank.busy:.0%}",
            _note(rank),
        )
        for rank in status.ranks
    ]
    lines = _table(("Rank", "Host", "State", "Step", "Phase", "Busy", "Note"), rows)
    for line, rank in zip(lines, [None, *status.ranks], strict=False):
        line.stylize("yellow" if rank and rank.unusual else "")
        yield line
    shown = len(rows)
    for group in status.groups:
        if rest := group.ranks[shown:]:
            what = ", ".join(filter(None, [group.state, _UNUSUAL.get(group.unusual or "", group.unusual)]))
            text = printable(f"{_counted(rest)}: {what or 'nothing unusual'}")
            yield Text(f"and {text}" if rows else text, "yellow" if group.unusual else "dim")
        shown = max(shown - len(group.ranks), 0)


def _note(rank: RankDetails) -> str:
    notes = []
    if rank.unusual and rank.unusual != "faulted":
        notes.append(_UNUSUAL.get(rank.unusual, rank.unusual))
    if rank.slowdown:
        notes.append(f"{rank.slowdown:.1f} times as slow")
    if rank.faults:
        notes.append(f"had {count(rank.faults, 'fault')}")
    return ", ".join(notes)


def _stacks(status: JobStatus) -> Iterator[Text]:
    """The largest group is the norm that the others differ from, so it is always shown."""
    stacks = status.stacks or []
    hidden = stacks[_MOST_STACKS - 1 : -1]
    shown = [*stacks[: _MOST_STACKS - 1], stacks[-1]] if hidden else stacks
    for stack in shown:
        yield Text(printable(f"{_counted(stack.ranks)}: {stack.place}"), "bold")
        yield from (Text(printable(line)) for line in stack.stack.splitlines()[1:])
    if hidden:
        ranks = _counted([rank for stack in hidden for rank in stack.ranks])
        yield Text(f"{ranks}: in {count(len(hidden), 'more place')}, which --json lists", "dim")


def _counted(ranks: Sequence[int]) -> str:
    return f"{rank_list(ranks)} ({len(ranks):,})" if len(ranks) > 2 else rank_list(ranks)


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[Text]:
    """Without its empty columns. rich's own table takes seconds for thousands of rows."""
    columns = [[head, *map(printable, cells)] for head, *cells in zip(heads, *rows, strict=True) if any(cells)]
    widths = [max(map(cell_len, column)) for column in columns]
    for index, cells in enumerate(zip(*columns, strict=True)):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        yield Text("  ".join(padded).rstrip(), "" if index else "dim")


def _ago(then: float, now: float) -> str:
    return f"{format_duration(seconds)} ago" if (seconds := round(now - then)) > 0 else "just now"
