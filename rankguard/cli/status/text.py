"""A picture as lines of text. What a job has said is only ever text here, never markup."""

import time
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from rankguard.cli.status.job_status import Incident, JobStatus, Rank
from rankguard.faults.classify import clip
from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import count, rank_list
from rankguard.launcher.logs.job_log import printable

_GOOD, _BAD = ("training", "running", "finished"), ("failed", "killed", "unreachable", "waiting_for_host")
_UNUSUAL = {
    "no_host": "no host",
    "died": "died",
    "host_silent": "no word from the host",
    "frozen": "frozen, or holding the GIL",
    "awaited": "the others wait for it",
    "straggler": "straggler",
    "faulted": "had a fault",
}
_NOTICEABLE_SECONDS, _STEPS_OF_A_STALL = 2.0, 3
_MOST_STACKS, _MESSAGE_CHARACTERS = 12, 200


def lines_of(status: JobStatus, now: float) -> list[Text]:
    """`now` serves for a log's ages; a controller's go by its own clock."""
    now = status.time if status.live else now
    facts = [(label, text) for label, text in _facts(status, now) if text]
    lines = [_headline(status), *(Text.assemble((f"{label:<12}", "dim"), printable(text)) for label, text in facts)]
    for section in (_incidents(status, now), _ranks(status), _stacks(status)):
        if more := list(section):
            lines += [Text(), *more]
    return lines


def _headline(status: JobStatus) -> Text:
    colour = "green" if status.state in _GOOD else "red" if status.state in _BAD else "yellow"
    code = "" if status.exit_code is None else f" with exit code {status.exit_code}"
    state = printable(status.state).replace("_", " ").upper()
    return Text.assemble((state, f"bold {colour}"), code, printable(f": {status.detail}" * bool(status.detail)))


def _facts(status: JobStatus, now: float) -> Iterator[tuple[str, str]]:
    if status.world_size:
        hosts = f" on {count(status.hosts['working'], 'host')}" if status.hosts else ""
        others = "".join(f", {status.hosts[role]} {role}" for role in ("missing", "spare") if status.hosts.get(role))
        ranks = f"{status.world_size:,} rank{'s' * (status.world_size > 1)}"
        yield "Job", f"{status.task}{', ' * bool(status.task)}{ranks}{hosts}{others}"
    if not status.live:
        yield (
            "Last event",
            f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(status.time))}, {_ago(status.time, now)}",
        )
    if not status.groups:
        return
    restarts = f"; {count(status.controller_restarts, 'controller restart')}" * bool(status.controller_restarts)
    yield "Generation", f"{status.generation}{restarts}"
    if status.step is not None:
        yield "Step", _step(status, now)
        yield "Goodput", _goodput(status)
        yield "Checkpoint", _checkpoint(status, now)
    yield "Faults", _faults(status)


def _step(status: JobStatus, now: float) -> str:
    parts = [f"{status.step:,}"]
    if status.step_seconds is not None and status.step_time is not None:
        parts.append(f"{_duration(status.step_seconds)} each")
        stall = max(_NOTICEABLE_SECONDS, _STEPS_OF_A_STALL * status.step_seconds)
        parts += [f"the last {_ago(status.step_time, now)}"] * (status.live and now - status.step_time > stall)
    return ", ".join(parts) + ("" if status.loss is None else f"; loss {status.loss:.4g}")


def _goodput(status: JobStatus) -> str:
    if status.goodput is None:
        return ""
    if status.training_seconds is None or status.lost_seconds is None:
        return f"{status.goodput:.1%}"
    lost = f"{_duration(status.lost_seconds)} lost" if status.lost_seconds else "nothing lost"
    return f"{status.goodput:.1%}: {lost} in {_duration(status.training_seconds)}"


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
    kinds = ", ".join(f"{number:,} {kind}" for kind, number in sorted(status.faults.items(), key=lambda it: -it[1]))
    cost = f"; {_duration(status.recovery_seconds)} in recoveries, {_lost(status.steps_lost)}"
    return kinds + cost * bool(status.recovery_seconds)


def _lost(steps: int | None) -> str:
    return "lost steps not known" if steps is None else f"{count(steps, 'step')} lost"


def _incidents(status: JobStatus, now: float) -> Iterator[Text]:
    rows = [
        (
            _ago(incident.time, now),
            incident.kind + f" +{incident.faults - 1}" * (incident.faults > 1),
            _culprit(incident),
            "" if incident.step is None or status.step is None else f"{incident.step:,}",
            _outcome(incident, status),
            clip(incident.message, _MESSAGE_CHARACTERS),
        )
        for incident in reversed(status.incidents)
    ]
    return _table(("Incident", "Fault", "Culprit", "Step", "Outcome", "Cause"), rows)


def _culprit(incident: Incident) -> str:
    if incident.rank is None:
        return "not known"
    return f"host {incident.host}" if incident.kind == FaultKind.HOST else f"rank {incident.rank} on {incident.host}"


def _outcome(incident: Incident, status: JobStatus) -> str:
    if incident.source is None:
        return "being mended" if status.live and status.state != "ending" else "not mended"
    if incident.seconds is None:
        return "all ranks restarted"
    lost = f", {_lost(incident.steps_lost)}" * (incident.steps_lost != 0)
    return f"{_duration(incident.seconds)}, {'own state' if incident.source == 'own' else incident.source}{lost}"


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
            text = f"{'and ' * bool(rows)}{_counted(rest)}: {what or 'nothing unusual'}"
            yield Text(printable(text), "yellow" if group.unusual else "dim")
        shown = max(shown - len(group.ranks), 0)


def _note(rank: Rank) -> str:
    notes = [_UNUSUAL.get(rank.unusual, rank.unusual)] if rank.unusual and rank.unusual != "faulted" else []
    notes += [f"{rank.slowdown:.1f} times as slow"] if rank.slowdown else []
    return ", ".join([*notes, *[f"had {count(rank.faults, 'fault')}"] * bool(rank.faults)])


def _stacks(status: JobStatus) -> Iterator[Text]:
    """The largest group is the norm that the others differ from, so it is always shown."""
    stacks = status.stacks or []
    hidden = stacks[_MOST_STACKS - 1 : -1]
    for stack in [*stacks[: _MOST_STACKS - 1], *stacks[_MOST_STACKS - 1 :][-1:]]:
        yield Text(printable(f"{_counted(stack.ranks)}: {stack.place}"), "bold")
        yield from (Text(printable(line)) for line in stack.stack.splitlines()[1:])
    if hidden:
        ranks = _counted([rank for stack in hidden for rank in stack.ranks])
        yield Text(f"{ranks}: in {count(len(hidden), 'more place')}, which --json lists", "dim")


def _counted(ranks: Sequence[int]) -> str:
    return rank_list(ranks) + f" ({len(ranks):,})" * (len(ranks) > 2)


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[Text]:
    """Without its empty columns. rich's own takes seconds for thousands of rows."""
    columns = [[head, *map(printable, cells)] for head, *cells in zip(heads, *rows, strict=True) if any(cells)]
    widths = [max(map(cell_len, column)) for column in columns]
    for index, cells in enumerate(zip(*columns, strict=True)):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        yield Text("  ".join(padded).rstrip(), "" if index else "dim")


def _ago(then: float, now: float) -> str:
    return f"{_duration(seconds)} ago" if (seconds := round(now - then)) > 0 else "just now"


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if not hours:
        return f"{minutes} min {int(seconds % 60)} s"
    return f"{hours} h {minutes % 60} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"
