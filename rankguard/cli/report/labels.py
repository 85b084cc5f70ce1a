"""The words and short texts that the page shows for times, states and events."""

from rankguard.cli.eventlog.launches import Launch
from rankguard.cli.eventlog.reader import LoggedEvent
from rankguard.cli.report.time_accounting import TimeUse
from rankguard.common.quantities import format_duration
from rankguard.faults.phrases import name_list
from rankguard.proto.enum_names import STAGE_NAMES
from rankguard.proto.events import (
    AdviceEvent,
    BatchSkippedEvent,
    CheckpointFailedEvent,
    ControllerRestartedEvent,
    HostLeftEvent,
    HostRetiredEvent,
    InfoEvent,
    RequestedEvent,
    ResumedInexactEvent,
    StragglerEvent,
    WarningEvent,
)

USES = {
    TimeUse.TRAINING: "Training",
    TimeUse.STARTING: "Starting",
    TimeUse.UNNOTICED: "Stalled, not yet noticed",
    TimeUse.RECOVERY: "Recovering",
    TimeUse.WAITING: "Waiting for a host",
    TimeUse.REDONE: "Steps that were lost",
    TimeUse.UNCERTAIN: "Work that may be lost",
    TimeUse.PAUSED: "Paused",
    TimeUse.ENDING: "Ending",
    TimeUse.BETWEEN: "Between launches",
}
STAGES = tuple(STAGE_NAMES.values())
SOURCES = {
    "own": "own state",
    "replica": "a replica",
    "snapshot": "a snapshot",
    "buddy": "a buddy's copy",
    "checkpoint": "a checkpoint",
    "scratch": "scratch",
}
_STATE_CLASSES = {"finished": "good", "stopped": "held", "interrupted": "bad", "failed": "bad"}


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}"


def outcome(launch: Launch) -> tuple[str, str]:
    """A CSS class and a label for how the launch ended."""
    if launch.ending is None:
        return "open", "Running, or cut off"
    state = launch.ending.state
    return _STATE_CLASSES[state], state.capitalize()


def event_text(event: LoggedEvent) -> str:
    """Empty for an event that the charts and the other tables show."""
    step = event.integer("step")
    host = event.text("host")
    message = event.text("message")
    match event.name:
        case WarningEvent.NAME | InfoEvent.NAME:
            return message
        case ResumedInexactEvent.NAME:
            return f"step {step}: {name_list(event.texts('inexact'))} did not come back from the checkpoint"
        case StragglerEvent.NAME:
            own = format_duration(event.seconds("own_seconds"))
            usual = format_duration(event.seconds("usual_seconds"))
            return f"rank {event.integer('rank')} on {host} works {own} a step, and the others {usual}"
        case CheckpointFailedEvent.NAME:
            return f"step {step}: {message}"
        case BatchSkippedEvent.NAME:
            return f"step {step} failed every time"
        case HostRetiredEvent.NAME:
            return f"{host}: {message}"
        case HostLeftEvent.NAME:
            return f"{host}, with exit code {event.integer('exit_code')}: {event.text('reason')}"
        case ControllerRestartedEvent.NAME:
            return "a new controller has learnt the job from its hosts"
        case RequestedEvent.NAME:
            return f"{event.text('command')}, by {event.text('by')}"
        case AdviceEvent.NAME:
            return f"the best interval is --checkpoint_every={event.integer('checkpoint_every')}"
    return ""
