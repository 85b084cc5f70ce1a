"""How the page puts things."""

from rankguard.cli.eventlog.launches import Launch
from rankguard.cli.eventlog.reader import LoggedEvent
from rankguard.cli.report.time_accounting import Use
from rankguard.proto.constants import RESUMABLE, SIGNALLED
from rankguard.proto.events import (
    AdviceEvent,
    BatchSkippedEvent,
    CheckpointFailedEvent,
    ControllerRestartedEvent,
    HostLeftEvent,
    HostRetiredEvent,
    RequestedEvent,
    StragglerEvent,
    WarningEvent,
)

USES = {
    Use.TRAINING: "Training",
    Use.STARTING: "Starting",
    Use.UNNOTICED: "Stalled, not yet noticed",
    Use.RECOVERY: "Recovering",
    Use.WAITING: "Waiting for a host",
    Use.REDONE: "Steps that were lost",
    Use.UNCERTAIN: "Work that may be lost",
    Use.PAUSED: "Paused",
    Use.ENDING: "Ending",
    Use.BETWEEN: "Between launches",
}
STAGES = ("stop", "clean", "rebuild_group", "repair", "resume")
SOURCES = {
    "own": "own state",
    "replica": "a replica",
    "snapshot": "a snapshot",
    "buddy": "a buddy's copy",
    "checkpoint": "a checkpoint",
    "scratch": "scratch",
}
_UNITS = ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s"))


def duration(seconds: float) -> str:
    for size, unit, smaller_size, smaller in _UNITS:
        whole, rest = divmod(round(seconds / smaller_size) * smaller_size, size)
        if whole and seconds > size - smaller_size / 120:
            return f"{whole} {unit}" + f" {rest // smaller_size} {smaller}" * bool(rest)
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    return f"{seconds:.3g} s"


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def outcome(launch: Launch) -> tuple[str, str]:
    """Its tone, and its word."""
    if launch.ending is None:
        return "open", "Running, or cut off"
    code = launch.ending.exit_code
    if code == 0:
        return "good", "Finished"
    if code == RESUMABLE:
        return "held", "Stopped"
    return "bad", "Interrupted" if code is not None and code > SIGNALLED else "Failed"


def remark(event: LoggedEvent) -> str:
    """For an event that no chart shows in full, else nothing."""
    step, host, message = event.integer("step"), event.text("host"), event.text("message")
    match event.name:
        case WarningEvent.NAME:
            return message
        case StragglerEvent.NAME:
            own, usual = duration(event.seconds("own_seconds")), duration(event.seconds("usual_seconds"))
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
