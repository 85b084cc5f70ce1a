"""Refuses an --inject that can be known, before the job starts, never to strike."""

from collections.abc import Mapping

from rankguard.errors import UsageError
from rankguard.faults.injecting import cannot_inject
from rankguard.launcher.config.layout import Layout
from rankguard.launcher.config.settings import Settings
from rankguard.launcher.config.task.api_search import Findings, search_for_api
from rankguard.launcher.config.task.command import Task
from rankguard.proto import control_pb2 as pb


def resolve_injections(settings: Settings, layout: Layout) -> tuple[pb.Injection, ...]:
    injections = tuple(settings["inject"] or ())
    if injections and layout.sim_level is not None:
        raise UsageError("--inject cannot strike in a dry run, which has no recovery")
    for injection in injections:
        if injection.rank >= layout.world_size:
            raise UsageError(f"--inject names rank {injection.rank}, but the last rank is {layout.world_size - 1}")
    return injections


def check_task_has_steps(task: Task, settings: Settings, environment: Mapping[str, str]) -> Findings:
    """Where the source leaves a doubt, the job starts, and the controller refuses it once it knows."""
    findings = search_for_api(task, settings["preload"] or (), environment)
    if findings.complete and not findings.imports_api:
        raise UsageError(cannot_inject(f"{task.name} does not use rankguard's API"))
    if findings.complete and not findings.has_loop:
        raise UsageError(cannot_inject(f"{task.name} has no such loop"))
    if not findings.imports_api:
        settings.warnings.append(f"--inject needs rankguard's API, and no use of that was found in {task.name}")
    return findings
