"""Refuses --inject and --resume_from for a task whose source shows that they would have no effect."""

from collections.abc import Mapping

from rankguard.errors import UsageError
from rankguard.faults.phrases import cannot_inject, cannot_resume
from rankguard.launcher.config.options import UserTask
from rankguard.launcher.config.sources.settings import Settings
from rankguard.launcher.config.task.api_search import ApiUse, search_for_api


def check_api_use(task: UserTask, settings: Settings, environment: Mapping[str, str]) -> ApiUse:
    """Where the source leaves a doubt, the job starts, and the controller refuses it once it knows."""
    api_use = search_for_api(task, settings["preload"] or (), environment)
    flag, refusal = ("--inject", cannot_inject) if settings["inject"] else ("--resume_from", cannot_resume)
    if api_use.complete and not api_use.imports_api:
        raise UsageError(refusal(f"{task.name} does not use rankguard's API"))
    if api_use.complete and not api_use.has_loop and settings["inject"]:
        raise UsageError(cannot_inject(f"{task.name} has no such loop"))
    if not api_use.imports_api:
        settings.warnings.append(f"{flag} needs rankguard's API, and no use of that was found in {task.name}")
    return api_use
