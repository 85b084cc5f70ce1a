"""The ranks on a host, which msrun's flags and torchrun's count in different words."""

import os

from rankguard.launcher.config.sources.settings import Settings
from rankguard.launcher.system.accelerators import find_accelerators


def choose_counts(settings: Settings) -> None:
    settings.choose_between(("worker_num", "local_worker_num"), ("nproc_per_node", "nnodes"))


def ranks_on_a_host(settings: Settings) -> int | None:
    """If an option says so outright."""
    local: int | None = settings["local_worker_num"]
    if not settings["nproc_per_node"]:
        return local
    if local not in (None, processes := _process_count(settings)):
        raise settings.refusal("nproc_per_node", f"contradicts {settings.as_written('local_worker_num')}")
    return processes


def _process_count(settings: Settings) -> int:
    wanted = settings["nproc_per_node"]
    if isinstance(wanted, int):
        return wanted
    if wanted != "cpu":
        accelerators = find_accelerators()
        if accelerators.count and accelerators.kind == {"gpu": "cuda", "xpu": "xpu"}.get(wanted, accelerators.kind):
            return accelerators.count
        if wanted != "auto":
            raise settings.refusal("nproc_per_node", f"counts {wanted.upper()}s, but torch finds none")
    return len(os.sched_getaffinity(0))
