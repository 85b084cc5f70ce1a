"""Refuses an --inject that can be known, before the job starts, never to occur."""

from rankguard.errors import UsageError
from rankguard.launcher.config.options import Layout
from rankguard.launcher.config.sources.settings import Settings
from rankguard.proto import control_pb2 as pb


def resolve_injections(settings: Settings, layout: Layout) -> tuple[pb.Injection, ...]:
    injections = tuple(settings["inject"] or ())
    if injections and layout.is_dry_run:
        raise UsageError("--inject cannot be used in a dry run, which has no recovery")
    for injection in injections:
        if injection.rank >= layout.world_size:
            raise UsageError(f"--inject names rank {injection.rank}, but the last rank is {layout.world_size - 1}")
    return injections
