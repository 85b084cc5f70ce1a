"""A picture as lines of text. What a job has said is only ever text here, never markup."""

import time
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from rankguard.cli.status.job_status import Incident, Picture, Rank
from rankguard.faults.classify import clip
from rankguard.faults.wording import count, rank_list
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


def lines_of(picture: Picture, now: float) -> list[Text]:
    """`now` serves for a log's ages; a controller's go by its own clock."""
    now = picture.time if picture.live else now
    facts = [(label, text) for label, text in _facts(picture, now) if text]
    lines = [_headline(picture), *(Text.assemble((f"{label:<12}", "dim"), printable(text)) for label, text in facts)]
    for section in (_incidents(picture, now), _ranks(picture), _stacks(picture)):
        if more := list(section):
            lines += [Text(), *more]
    return lines


def _headline(picture: Picture) -> Text:
    colour = "green" if picture.state in _GOOD else "red" if picture.state in _BAD else "yellow"
    code = "" if picture.exit_code is None else f" with exit code {picture.exit_code}"
    state = printable(picture.state).replace("_", " ").upper()
    return Text.assemble((state, f"bold {colour}"), code, printable(f": {picture.detail}" * bool(picture.detail)))


def _facts(picture: Picture, now: float) -> Iterator[tuple[str, str]]:
    if picture.world_size:
        hosts = f" on {count(picture.hosts['working'], 'host')}" if picture.hosts else ""
        others = "".join(f", {picture.hosts[role]} {role}" for role in ("missing", "spare") if picture.hosts.get(role))
        ranks = f"{picture.world_size:,} rank{'s' * (picture.world_size > 1)}"
        yield "Job", f"{picture.task}{', ' * bool(picture.task)}{ranks}{hosts}{others}"
    if not picture.live:
        yield (
            "Last event",
            f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(picture.time))}, {_ago(picture.time, now)}",
        )
    if not picture.groups:
        return
    restarts = f"; {count(picture.controller_restarts, 'controller restart')}" * bool(picture.controller_restarts)
    yield "Generation", f"{picture.generation}{restarts}"
    if picture.step is not None:
        yield "Step", _step(picture, now)
        yield "Goodput", _goodput(picture)
        yield "Checkpoint", _checkpoint(picture, now)
    yield "Faults", _faults(picture)


def _step(picture: Picture, now: float) -> str:
    parts = [f"{picture.step:,}"]
    if picture.step_seconds is not None and picture.step_time is not None:
        parts.append(f"{_duration(picture.step_seconds)} each")
        stall = max(_NOTICEABLE_SECONDS, _STEPS_OF_A_STALL * picture.step_seconds)
        parts += [f"the last {_ago(picture.step_time, now)}"] * (picture.live and now - picture.step_time > stall)
    return ", ".join(parts) + ("" if picture.loss is None else f"; loss {picture.loss:.4g}")


def _goodput(picture: Picture) -> str:
    if picture.goodput is None:
        return ""
    if picture.training_seconds is None or picture.lost_seconds is None:
        return f"{picture.goodput:.1%}"
    lost = f"{_duration(picture.lost_seconds)} lost" if picture.lost_seconds else "nothing lost"
    return f"{picture.goodput:.1%}: {lost} in {_duration(picture.training_seconds)}"


def _checkpoint(picture: Picture, now: float) -> str:
    text = "none"
    if saved := picture.checkpoint:
        when = "from an earlier launch" if saved.time is None else _ago(saved.time, now)
        text = f"step {saved.step or 0:,}, {when}, in {saved.path}"
    failed = picture.failed_checkpoint_step
    return text if failed is None else f"step {failed:,} was NOT saved; before that, {text}"


def _faults(picture: Picture) -> str:
    if not picture.faults:
        return "none"
    kinds = ", ".join(f"{number:,} {kind}" for kind, number in sorted(picture.faults.items(), key=lambda it: -it[1]))
    cost = f"; {_duration(picture.recovery_seconds)} in recoveries, {_lost(picture.steps_lost)}"
    return kinds + cost * bool(picture.recovery_seconds)


def _lost(steps: int | None) -> str:
    return "lost steps not known" if steps is None else f"{count(steps, 'step')} lost"


def _incidents(picture: Picture, now: float) -> Iterator[Text]:
    rows = [
        (
            _ago(incident.time, now),
            incident.kind + f" +{incident.faults - 1}" * (incident.faults > 1),
            _culprit(incident),
            "" if incident.step is None or picture.step is None else f"{incident.step:,}",
            _outcome(incident, picture),
            clip(incident.message, _MESSAGE_CHARACTERS),
        )
        for incident in reversed(picture.incidents)
    ]
    return _table(("Incident", "Fault", "Culprit", "Step", "Outcome", "Cause"), rows)


def _culprit(incident: Incident) -> str:
    if incident.rank is None:
        return "not known"
    return f"host {incident.host}" if incident.kind == "host" else f"rank {incident.rank} on {incident.host}"


def _outcome(incident: Incident, picture: Picture) -> str:
    if incident.source is None:
        return "being mended" if picture.live and picture.state != "ending" else "not mended"
    if incident.seconds is None:
        return "all ranks restarted"
    lost = f", {_lost(incident.steps_lost)}" * (incident.steps_lost != 0)
    return f"{_duration(incident.seconds)}, {'own state' if incident.source == 'own' else incident.source}{lost}"


def _ranks(picture: Picture) -> Iterator[Text]:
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
        for rank in picture.ranks
    ]
    lines = _table(("Rank", "Host", "State", "Step", "Phase", "Busy", "Note"), rows)
    for line, rank in zip(lines, [None, *picture.ranks], strict=False):
        line.stylize("yellow" if rank and rank.unusual else "")
        yield line
    shown = len(rows)
    for group in picture.groups:
        if rest := group.ranks[shown:]:
            what = ", ".join(filter(None, [group.state, _UNUSUAL.get(group.unusual or "", group.unusual)]))
            text = f"{'and ' * bool(rows)}{_counted(rest)}: {what or 'nothing unusual'}"
            yield Text(printable(text), "yellow" if group.unusual else "dim")
        shown = max(shown - len(group.ranks), 0)


def _note(rank: Rank) -> str:
    notes = [_UNUSUAL.get(rank.unusual, rank.unusual)] if rank.unusual and rank.unusual != "faulted" else []
    notes += [f"{rank.slowdown:.1f} times as slow"] if rank.slowdown else []
    return ", ".join([*notes, *[f"had {count(rank.faults, 'fault')}"] * bool(rank.faults)])


def _stacks(picture: Picture) -> Iterator[Text]:
    """The largest group is the norm that the others differ from, so it is always shown."""
    stacks = picture.stacks or []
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
