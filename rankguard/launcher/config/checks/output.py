"""Which logs are written, and which ranks reach the console."""

import socket
from collections.abc import Mapping
from pathlib import Path

from rankguard.launcher.config.options import Layout, OutputOptions
from rankguard.launcher.config.sources.settings import Settings


def resolve_output(
    settings: Settings, layout: Layout, environment: Mapping[str, str], under_srun: bool
) -> OutputOptions:
    settings.choose_between(("tail_worker_log",), ("local_ranks_filter",))
    tailed = settings["tail_worker_log"]
    filtered = settings["local_ranks_filter"]
    for option, named, size in (
        ("tail_worker_log", tailed, layout.world_size),
        ("local_ranks_filter", filtered, layout.local_size),
        *((option, dict(settings[option].by_rank), layout.local_size) for option in ("redirects", "tee")),
    ):
        if named and max(named) >= size:
            settings.warnings.append(
                f"{settings.as_written(option)} names rank {max(named)}, but the last is {size - 1}"
            )
    return OutputOptions(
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
