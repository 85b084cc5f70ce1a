"""What is saved and checked, and how long a job may stand still."""

from pathlib import Path

from rankguard.common.modes import Modes
from rankguard.errors import UsageError
from rankguard.launcher.config.flags import SECTIONS
from rankguard.launcher.config.options import ProtectionOptions
from rankguard.launcher.config.sources.ato_file import read_history
from rankguard.launcher.config.sources.settings import Settings
from rankguard.launcher.config.values import Period
from rankguard.proto import control_pb2 as pb
from rankguard.state.disk.lineage import merged

_DEFAULT_CHECKPOINT_PERIOD = Period(seconds=1800)
_LARGEST_COUNT = 2**31
_NEED_THE_API = [flag.name for title in ("Saved state", "Bad results and hangs") for flag in SECTIONS[title]]


def resolve_protection(settings: Settings, modes: Modes, dry: bool) -> ProtectionOptions:
    for name in ("audit_every", "spike_factor", "max_skipped_batches"):
        if settings[name] and settings[name] != Period() and "TRE" not in modes.enabled:
            raise settings.refusal(name, f"needs mode TRE, which is off ({modes.origin})")
    for name in ("checkpoint_dir", "resume_from"):
        if settings.source(name) and not settings[name]:
            raise settings.refusal(name, "is empty")
    folder = None if dry else settings["checkpoint_dir"]  # a dry run's numbers must not get among real ones
    checkpoints = settings["checkpoint_every"] or (_DEFAULT_CHECKPOINT_PERIOD if folder else Period())
    steps = int(modes.items.get("TRE_SNAPSHOT_STEPS", 0))
    if steps > _LARGEST_COUNT:
        raise UsageError("TRE_SNAPSHOT_STEPS is too large")
    snapshots = settings["snapshot_every"] or Period(steps, auto=not steps)
    audits = settings["audit_every"] or Period(auto="TRE" in modes.enabled and not dry)
    schedule = pb.Schedule(
        snapshots=snapshots != Period(),
        snapshot_steps=snapshots.steps,
        snapshot_seconds=snapshots.seconds,
        checkpoint_steps=checkpoints.steps,
        checkpoint_seconds=checkpoints.seconds,
        checkpoint_auto=checkpoints.auto,
        final_checkpoint=bool(folder) or checkpoints != Period(),
        audit_steps=audits.steps,
        audit_seconds=audits.seconds,
        audit_auto=audits.auto,
        spike_factor=settings["spike_factor"],
        skip_steps=[pb.StepRange(start=run.start, stop=run.stop) for run in merged(settings["skip_steps"] or [])],
        restart_epoch=settings["restart_epoch"],
    )
    history_file = None
    if modes.items.get("ATO") == "1" and not dry:
        history_file = Path(modes.items.get("ATO_PATH", "ato_info.json")).absolute()
    job = pb.JobSpec(
        schedule=schedule,
        hang_timeouts=pb.HangTimeouts(
            step=settings["hang_timeout"], setup=settings["setup_timeout"], first_step=settings["first_step_timeout"]
        ),
        named_folder=bool(folder),
        resume_from=bool(settings["resume_from"]) and not dry,
        max_skipped_batches=settings["max_skipped_batches"],
        roll_back_to_checkpoint=modes.items.get("TRE") == "1",
        ato_counts=read_history(history_file) if history_file else None,
    )
    job.ato_counts.threshold = min(int(modes.items.get("ATO_THRESHOLD", 1)), _LARGEST_COUNT)
    asked_for = next((settings.as_written(name) for name in _NEED_THE_API if settings.source(name) and not dry), "")
    resume_from = None if dry else settings["resume_from"]
    return ProtectionOptions(job, folder, resume_from, settings["checkpoint_keep"], history_file, asked_for)
