"""Turns a command line into the Options of a job, or refuses it."""

import signal
from collections.abc import Mapping

from rankguard.common.modes import modes_from
from rankguard.common.paths import refuse_url
from rankguard.errors import UsageError
from rankguard.launcher.config.binding.plan import plan_bindings
from rankguard.launcher.config.checks.api_use import check_api_use
from rankguard.launcher.config.checks.injections import resolve_injections
from rankguard.launcher.config.checks.layout import resolve_layout
from rankguard.launcher.config.checks.metrics import resolve_metrics
from rankguard.launcher.config.checks.output import resolve_output
from rankguard.launcher.config.checks.protection import resolve_protection
from rankguard.launcher.config.checks.rank_table import check_rank_table
from rankguard.launcher.config.checks.rendezvous import resolve_rendezvous
from rankguard.launcher.config.options import (
    EnvironmentOptions,
    HealthOptions,
    Layout,
    Options,
    ScriptScan,
    ShutdownOptions,
    thread_default,
)
from rankguard.launcher.config.sources.command_line import CommandLine
from rankguard.launcher.config.sources.config_file import read_config
from rankguard.launcher.config.sources.settings import Settings
from rankguard.launcher.config.sources.slurm import fill_from_slurm
from rankguard.launcher.config.task.command import resolve_task
from rankguard.launcher.config.task.script_scan import scan_task


def resolve(line: CommandLine, environment: Mapping[str, str], scan: ScriptScan | None = None) -> Options:
    """Raises UsageError, or SyntaxError for a script that does not compile. A task of ours comes with its scan."""
    config = line.typed["config"].value if "config" in line.typed else None
    settings = Settings(line.typed, environment, read_config(config) if config else {})
    modes = modes_from(environment)
    error_file = environment.get("TORCHELASTIC_ERROR_FILE", "")
    refuse_url(error_file, f"TORCHELASTIC_ERROR_FILE={error_file}")
    under_srun = fill_from_slurm(settings, environment)
    layout = resolve_layout(settings, environment)
    if settings["rank_table_file"]:
        try:
            check_rank_table(settings["rank_table_file"], layout)
        except ValueError as problem:
            raise settings.refusal("rank_table_file", problem) from None
    settings.choose_between(("preload",), ("no_preload",))
    if settings["preload"] and settings["no_preload"]:
        raise UsageError("--preload and --no_preload contradict each other")
    task = resolve_task(line.task, None if scan else _task_form(settings), environment)
    if settings["preload"] and not task.python_arguments:
        raise settings.refusal("preload", f"needs a script or module that this Python runs, which {task.name} is not")
    given = {**environment, **thread_default(layout.local_size)}
    is_ours = scan is not None
    scan = scan or scan_task(task, given.keys(), settings["preload"] or [])
    injections = resolve_injections(settings, layout)
    imports_api = scan.names_the_api
    resumes = bool(settings["resume_from"]) and not layout.is_dry_run
    if (injections or resumes) and not is_ours:
        imports_api = check_api_use(task, settings, environment).imports_api
    rendezvous = resolve_rendezvous(settings, layout, scan.names_the_api, environment)
    return Options(
        task=task,
        scan=scan,
        layout=layout,
        rendezvous=rendezvous,
        metrics=resolve_metrics(settings, rendezvous),
        output=resolve_output(settings, layout, environment, under_srun),
        bindings=plan_bindings(settings, layout.local_size, environment),
        modes=modes,
        protection=resolve_protection(settings, modes, dry=layout.is_dry_run),
        max_restarts=settings["max_restarts"],
        injections=injections,
        imports_api=imports_api,
        preload=None if settings["no_preload"] else tuple(settings["preload"] or ()),
        standby=not settings["no_standby"],
        join=settings["join"],
        shutdown=_resolve_shutdown(settings),
        health=HealthOptions(settings["health_check"], settings["gpu_check_timeout"]),
        environment=EnvironmentOptions(
            settings["role"], settings["rank_table_file"], _visible_devices(settings, layout, environment)
        ),
        warnings=tuple(settings.warnings),
    )


def _resolve_shutdown(settings: Settings) -> ShutdownOptions:
    sigterm = [signal.SIGTERM] if signal.SIGTERM in settings["signals_to_handle"] else []
    stop_signals = (*sigterm, *(settings["stop_signal"] or ()))
    signals = tuple(dict.fromkeys([*settings["signals_to_handle"], *stop_signals]))
    return ShutdownOptions(signals, stop_signals, settings["shutdown_timeout"])


def _task_form(settings: Settings) -> str | None:
    settings.choose_between(("module",), ("no_python",), ("run_path",))
    if settings["module"] and settings["no_python"]:
        raise UsageError("--module and --no_python contradict each other")
    return next((form for form in ("run_path", "module", "no_python") if settings[form]), None)


def _visible_devices(settings: Settings, layout: Layout, environment: Mapping[str, str]) -> tuple[str, ...] | None:
    if not settings["virtual_local_rank"]:
        return None
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return tuple(map(str, range(layout.local_size)))
    devices = tuple(listed.replace(",", " ").split())
    if len(devices) < layout.local_size:
        raise UsageError(
            f"--virtual_local_rank needs a GPU for each of {layout.local_size} ranks, "
            f"but CUDA_VISIBLE_DEVICES names {len(devices)}"
        )
    return devices
