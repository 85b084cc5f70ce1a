"""Renders page.html, with its styles, scripts and data inside it."""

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
from rankguard.cli.report import labels, tables
from rankguard.cli.report.plot import plot_of
from rankguard.cli.report.time_accounting import TimeUse, time_spans
from rankguard.common.quantities import format_duration
from rankguard.faults.kinds import TRAITS, FaultKind
from rankguard.faults.phrases import rank_list
from rankguard.launcher.logs.job_log import printable
from rankguard.proto.events import ProgressEvent, RecoveredEvent, ResumedEvent

_LONGEST_TEXT = 2000
_EVENTS_WITH_A_STEP = (ProgressEvent, RecoveredEvent, ResumedEvent)


def render(launches: Sequence[Launch], launches_left_out: int, unreadable_lines: int) -> str:
    spans = time_spans(launches)
    incidents = tables.incident_rows(launches, spans)
    seconds = tables.seconds_by_use(spans)
    recoveries = [row.incident.recovery for row in incidents if row.incident.recovery]
    stages = [row.incident.stages for row in incidents if row.incident.recovery]
    has_steps = any(launch.named(ProgressEvent) for launch in launches)
    steps = [e.integer("step") for launch in launches for e in launch.events if e.is_a(*_EVENTS_WITH_A_STEP)]
    offset = datetime.fromtimestamp(launches[0].began).astimezone().utcoffset()
    assert offset is not None
    zone = timezone(offset)  # fixed, so that the axis has no jump
    script = "".join(_source(name) for name in ("timeline.js", "incidents.js"))

    environment = jinja2.Environment(
        autoescape=True, finalize=_as_text, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "duration": format_duration,
        "percent": labels.percent,
        "outcome": labels.outcome,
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
        training=seconds.get(TimeUse.TRAINING, 0.0),
        uncertain=seconds.get(TimeUse.UNCERTAIN, 0.0),
        uses=labels.USES if has_steps else labels.USES | {TimeUse.TRAINING: "Running"},
        step=steps[-1] if has_steps else None,
        checkpoint=next((launch.checkpoint for launch in reversed(launches) if launch.checkpoint), None),
        incidents=incidents,
        recoveries=recoveries,
        inexact=sorted({name for launch in launches for name in launch.inexact}),
        median_stages={name: statistics.median([s.get(name, 0.0) for s in stages] or [0.0]) for name in labels.STAGES},
        kinds=Counter(fault.kind for row in incidents for fault in row.incident.faults).most_common(),
        hosts=tables.host_rows(launches, incidents),
        other_events=tables.event_rows(launches),
        labels=labels,
        FaultKind=FaultKind,
        plot=plot_of(launches, spans, incidents) | {"clock": launches[0].began + offset.total_seconds()},
        style=Markup(_source("page.css") + _kind_styles()),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _kind_styles() -> str:
    rules = (f".{kind} {{ --tint: {traits.colour}; --shape: {traits.shape}; }}\n" for kind, traits in TRAITS.items())
    return "".join(rules)


def _source(name: str) -> str:
    return (files("rankguard.cli.report") / name).read_text(encoding="utf-8")


def _as_text(value: object) -> object:
    """Escaping leaves control characters, which can turn the rest of a line around or hide it."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    text = printable(value[:_LONGEST_TEXT])
    return f"{text}…" if len(value) > _LONGEST_TEXT else text
