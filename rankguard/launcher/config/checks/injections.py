"""Refuses an --inject that can be known, before the job starts, never to occur."""

from collections.abc import Mapping

from rankguard.errors import UsageError
from rankguard.faults.phrases import cannot_inject
from rankguard.launcher.config.options import Layout, UserTask
from rankguard.launcher.config.sources.settings import Settings
from rankguard.launcher.config.task.api_search import ApiUse, search_for_api
from rankguard.proto import control_pb2 as pb


def resolve_injections(settings: Settings, layout: Layout) -> tuple[pb.Injection, ...]:
    injections = tuple(settings["inject"] or ())
    if injections and layout.is_dry_run:
        raise UsageError("--inject cannot be used in a dry run, which has no recovery")
    for injection in injections:
        if injection.rank >= layout.world_size:
            raise UsageError(f"--inject names rank {injection.rank}, but the last rank is {layout.world_size - 1}")
    return injections


def check_task_has_steps(task: UserTask, settings: Settings, environment: Mapping[str, str]) -> ApiUse:
    """Where the source leaves a doubt, the job starts, and the controller refuses it once it knows."""
    api_use = search_for_api(task, settings["preload"] or (), environment)
    if api_use.complete and not api_use.imports_api:
        raise UsageError(cannot_inject(f"{task.name} does not use rankguard's API"))
    if api_use.complete and not api_use.has_loop:
        raise UsageError(cannot_inject(f"{task.name} has no such loop"))
    if not api_use.imports_api:
        settings.warnings.append(f"--inject needs rankguard's API, and no use of that was found in {task.name}")
    return api_use
