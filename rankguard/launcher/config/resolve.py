"""Turns a command line into the Options of a job, or refuses it."""

import signal
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rankguard.common.modes import Modes, modes_from
from rankguard.common.paths import refuse_url
from rankguard.errors import UsageError
from rankguard.launcher.config.binding.plan import Bindings, plan_bindings
from rankguard.launcher.config.command_line import CommandLine
from rankguard.launcher.config.config_file import read_config
from rankguard.launcher.config.injections import check_task_has_steps, resolve_injections
from rankguard.launcher.config.layout import Layout, resolve_layout
from rankguard.launcher.config.metrics import resolve_metrics
from rankguard.launcher.config.protection import Protection, resolve_protection
from rankguard.launcher.config.rank_table import check_rank_table
from rankguard.launcher.config.rendezvous import Rendezvous, resolve_rendezvous
from rankguard.launcher.config.settings import Settings
from rankguard.launcher.config.slurm import fill_from_slurm
from rankguard.launcher.config.task.command import Task, resolve_task
from rankguard.launcher.config.task.script_scan import Reading, read_task
from rankguard.launcher.config.values import Streams
from rankguard.launcher.workers.environment import thread_default
from rankguard.proto import control_pb2 as pb


@dataclass(frozen=True)
class Output:
    log_dir: Path
    log_stem: str  # may have {ip} in it
    tailed: frozenset[int] | None  # the ranks that reach the console
    filtered: frozenset[int] | None  # the same, by local rank
    redirects: Streams
    tee: Streams
    filters: Mapping[int, list[str]]  # by descriptor
    prefix_template: str
    shared_console: bool  # all hosts' consoles end in one place


@dataclass(frozen=True)
class Options:
    task: Task
    reading: Reading
    layout: Layout
    rendezvous: Rendezvous
    metrics: tuple[str, int] | None
    output: Output
    bindings: Bindings
    modes: Modes
    protection: Protection
    max_restarts: int | None
    injections: tuple[pb.Injection, ...]
    imports_api: bool  # the task's source does, at some depth; it is searched only for --inject
    preload: tuple[str, ...] | None  # beside the framework; None for no fork server at all
    join: bool
    signals: tuple[signal.Signals, ...]
    stop_signals: tuple[signal.Signals, ...]  # those of them on which the job saves
    shutdown_seconds: float | None
    role: str
    rank_table: Path | None
    visible_devices: tuple[str, ...] | None  # by local rank, for --virtual_local_rank
    health_check: str | None
    gpu_check_seconds: float  # 0 leaves the GPUs unwatched
    warnings: tuple[str, ...]

    @property
    def uses_api(self) -> bool:
        return self.reading.names_the_api and self.layout.sim_level is None

    @property
    def log_stem(self) -> str:
        return self.output.log_stem.replace("{ip}", self.rendezvous.named_address or self.rendezvous.address)

    def grace(self, default: float) -> float:
        return default if self.shutdown_seconds is None else self.shutdown_seconds

    def shows(self, rank: int) -> bool:
        tailed, filtered = self.output.tailed, self.output.filtered
        return (tailed is None or rank in tailed) and (filtered is None or self.layout.local_rank(rank) in filtered)

    def at(self, address: str) -> "Options":
        return replace(self, rendezvous=replace(self.rendezvous, address=address))

    def assigned(self, ranks: range, node: int, nodes: int) -> "Options":
        if self.layout.sim_level is not None:
            return self
        return replace(self, layout=replace(self.layout, ranks=ranks, node=node, nodes=nodes))


def resolve(line: CommandLine, environment: Mapping[str, str], reading: Reading | None = None) -> Options:
    """Raises UsageError, or SyntaxError for a script that does not compile. A task of ours comes with its reading."""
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
    task = resolve_task(line.task, None if reading else _task_form(settings), environment)
    if settings["preload"] and not task.python_arguments:
        raise settings.refusal("preload", f"needs a script or module that this Python runs, which {task.name} is not")
    given = {**environment, **thread_default(layout.local_size)}
    is_ours = reading is not None
    reading = reading or read_task(task, given.keys(), settings["preload"] or [])
    injections, imports_api = resolve_injections(settings, layout), reading.names_the_api
    if injections and not is_ours:
        imports_api = check_task_has_steps(task, settings, environment).imports_api
    rendezvous = resolve_rendezvous(settings, layout, reading.names_the_api, environment)
    stop_signals = (*{signal.SIGTERM}.intersection(settings["signals_to_handle"]), *(settings["stop_signal"] or ()))
    return Options(
        task=task,
        reading=reading,
        layout=layout,
        rendezvous=rendezvous,
        metrics=resolve_metrics(settings, rendezvous),
        output=_output(settings, layout, environment, under_srun),
        bindings=plan_bindings(settings, layout.local_size, environment),
        modes=modes,
        protection=resolve_protection(settings, modes, dry=layout.sim_level is not None),
        max_restarts=settings["max_restarts"],
        injections=injections,
        imports_api=imports_api,
        preload=None if settings["no_preload"] else tuple(settings["preload"] or ()),
        join=settings["join"],
        signals=tuple(dict.fromkeys([*settings["signals_to_handle"], *stop_signals])),
        stop_signals=stop_signals,
        shutdown_seconds=settings["shutdown_timeout"],
        role=settings["role"],
        rank_table=settings["rank_table_file"],
        visible_devices=_visible_devices(settings, layout, environment),
        health_check=settings["health_check"],
        gpu_check_seconds=settings["gpu_check_timeout"],
        warnings=tuple(settings.warnings),
    )


def _task_form(settings: Settings) -> str | None:
    settings.choose_between(("module",), ("no_python",), ("run_path",))
    if settings["module"] and settings["no_python"]:
        raise UsageError("--module and --no_python contradict each other")
    return next((form for form in ("run_path", "module", "no_python") if settings[form]), None)


def _output(settings: Settings, layout: Layout, environment: Mapping[str, str], under_srun: bool) -> Output:
    settings.choose_between(("tail_worker_log",), ("local_ranks_filter",))
    tailed, filtered = settings["tail_worker_log"], settings["local_ranks_filter"]
    for option, named, size in (
        ("tail_worker_log", tailed, layout.world_size),
        ("local_ranks_filter", filtered, layout.local_size),
        *((option, dict(settings[option].by_rank), layout.local_size) for option in ("redirects", "tee")),
    ):
        if named and max(named) >= size:
            settings.warnings.append(f"{settings.said(option)} names rank {max(named)}, but the last is {size - 1}")
    return Output(
        log_dir=settings["log_dir"] or Path.cwd(),
        log_stem=settings["worker_log_name"].replace("{hostname}", socket.gethostname()),
        tailed=tailed,
        filtered=filtered,
        redirects=settings["redirects"],
        tee=settings["tee"],
        filters={1: settings["duplicate_stdout_filters"] or [], 2: settings["duplicate_stderr_filters"] or []},
        prefix_template=environment.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or "[${role_name}${local_rank}]:",
        shared_console=under_srun,
    )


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
