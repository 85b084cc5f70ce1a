"""Fills in the page."""

import base64
import hashlib
import statistics
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timezone
from importlib.resources import files

import jinja2
from markupsafe import Markup

from rankguard.cli.eventlog.launches import Launch
from rankguard.cli.report import tables, wording
from rankguard.cli.report.plot import plot_of
from rankguard.cli.report.time_accounting import Use, account_for
from rankguard.faults.kinds import TRAITS, FaultKind
from rankguard.faults.phrases import rank_list
from rankguard.launcher.logs.job_log import printable
from rankguard.proto.events import ProgressEvent, RecoveredEvent, ResumedEvent

_LONGEST_TEXT = 2000
_TELL_THE_STEP = (ProgressEvent, RecoveredEvent, ResumedEvent)


def render(launches: Sequence[Launch], launches_left_out: int, unreadable_lines: int) -> str:
    spans = account_for(launches)
    cases = tables.cases_of(launches, spans)
    seconds = tables.seconds_by_use(spans)
    recoveries = [case.incident.recovery for case in cases if case.incident.recovery]
    stages = [case.incident.stages for case in cases if case.incident.recovery]
    tells_steps = any(launch.named(ProgressEvent) for launch in launches)
    steps = [e.integer("step") for launch in launches for e in launch.events if e.is_a(*_TELL_THE_STEP)]
    offset = datetime.fromtimestamp(launches[0].began).astimezone().utcoffset()
    assert offset is not None
    zone = timezone(offset)  # fixed, so that the axis has no jump
    script = "".join(_source(name) for name in ("timeline.js", "incidents.js"))

    environment = jinja2.Environment(
        autoescape=True, finalize=_as_text, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "duration": wording.duration,
        "percent": wording.percent,
        "outcome": wording.outcome,
        "rank_list": rank_list,
        "median": statistics.median,
        "grouped": "{:,}".format,
        "clock": lambda time, form="%b %-d, %H:%M:%S": datetime.fromtimestamp(time, zone).strftime(form),
    }
    return environment.from_string(_source("page.html")).render(
        launches=launches,
        launches_left_out=launches_left_out,
        unreadable_lines=unreadable_lines,
        zone=zone.tzname(None),
        seconds=seconds,
        wall=sum(seconds.values()),
        training=seconds.get(Use.TRAINING, 0.0),
        uncertain=seconds.get(Use.UNCERTAIN, 0.0),
        uses=wording.USES if tells_steps else wording.USES | {Use.TRAINING: "Running"},
        step=steps[-1] if tells_steps else None,
        checkpoint=next((launch.checkpoint for launch in reversed(launches) if launch.checkpoint), None),
        cases=cases,
        recoveries=recoveries,
        usual_stages={name: statistics.median([s.get(name, 0.0) for s in stages] or [0.0]) for name in wording.STAGES},
        kinds=Counter(fault.kind for case in cases for fault in case.incident.faults).most_common(),
        hosts=tables.hosts_of(launches, cases),
        remarks=tables.remarks_of(launches),
        wording=wording,
        FaultKind=FaultKind,
        plot=plot_of(launches, spans, cases) | {"clock": launches[0].began + offset.total_seconds()},
        style=Markup(_source("page.css") + _kind_styles()),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _kind_styles() -> str:
    return "".join(f".{kind} {{ --tint: {row.colour}; --shape: {row.shape}; }}\n" for kind, row in TRAITS.items())


def _source(name: str) -> str:
    return (files("rankguard.cli.report") / name).read_text(encoding="utf-8")


def _as_text(value: object) -> object:
    """Escaping leaves control characters, which can turn the rest of a line around or hide it."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return printable(value[:_LONGEST_TEXT]) + "…" * (len(value) > _LONGEST_TEXT)
