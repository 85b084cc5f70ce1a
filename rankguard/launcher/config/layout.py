"""Which ranks the job has, and which of them this host starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from rankguard.errors import UsageError
from rankguard.launcher.config.binding.accelerators import find_accelerators
from rankguard.launcher.config.flags import FLAGS, MSRUN
from rankguard.launcher.config.settings import Settings, Source, read_setting
from rankguard.proto.constants import MAX_LOCAL_RANKS, MAX_RANKS

_MAX_DRY_WORKERS = 128


@dataclass(frozen=True)
class Layout:
    world_size: int
    local_size: int
    ranks: range  # those that start here; on several hosts the controller has the last word
    sim_level: int | None  # None unless this is a dry run
    node: int | None = None  # this host's index
    nodes: int = 1

    def local_rank(self, rank: int) -> int:
        return rank - self.ranks.start if self.sim_level is None else rank % self.local_size


def resolve_layout(settings: Settings, environment: Mapping[str, str]) -> Layout:
    choose_counts(settings)
    level = None if settings["sim_level"] in (None, -1) else settings["sim_level"]
    world, local = _counts(settings)
    if level is not None:
        ranks = _dry_ranks(settings, environment, world, local)
        return Layout(world, local, ranks, level, ranks.start // local, -(-world // local))
    if settings["sim_rank_id"] not in (None, -1):
        raise settings.refusal("sim_rank_id", "needs --sim_level")
    if local > MAX_LOCAL_RANKS:
        name = next(name for name in ("local_worker_num", "nproc_per_node", "worker_num") if settings[name])
        raise settings.refusal(name, f"is above the limit of {MAX_LOCAL_RANKS} ranks on a host")
    if world > MAX_RANKS:
        name = "worker_num" if settings["worker_num"] else "nnodes"
        raise settings.refusal(name, f"is above the limit of {MAX_RANKS:,} ranks in a job")
    if local < world or settings["spares"]:
        return Layout(world, local, range(local), None, _node(settings, world, local), -(-world // local))
    if settings["node_rank"] > 0:
        _check_lone_node(settings)
    return Layout(world, local, range(world), None)


def choose_counts(settings: Settings) -> None:
    settings.choose_between(("worker_num", "local_worker_num"), ("nproc_per_node", "nnodes"))


def ranks_on_a_host(settings: Settings) -> int | None:
    """If an option says so outright."""
    local: int | None = settings["local_worker_num"]
    if not settings["nproc_per_node"]:
        return local
    if local not in (None, processes := _process_count(settings)):
        raise settings.refusal("nproc_per_node", f"contradicts {settings.said('local_worker_num')}")
    return processes


def _node(settings: Settings, world: int, local: int) -> int | None:
    if settings["node_rank"] < 0 or settings["rdzv_backend"] == "c10d":
        return None
    most = (settings["nnodes"] or world - local + 1) + settings["spares"]
    if settings["node_rank"] >= most:
        raise settings.refusal("node_rank", f"is no host of this job: the last can be {most - 1}")
    return int(settings["node_rank"])


def _counts(settings: Settings) -> tuple[int, int]:
    world, nodes, local = settings["worker_num"], settings["nnodes"], ranks_on_a_host(settings)
    local_name = "nproc_per_node" if settings["nproc_per_node"] else "local_worker_num"
    if not (world or local or nodes):
        _note_default_count(settings)
    local = local or max((world or 1) // (nodes or 1), 1)
    if world and local > world:
        raise settings.refusal(local_name, f"is above {settings.said('worker_num')}")
    if world and nodes and nodes * local != world:
        raise settings.refusal("nnodes", f"with {local} on each contradicts {settings.said('worker_num')}")
    return world or local * (nodes or 1), local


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


def _note_default_count(settings: Settings) -> None:
    if any(flag.origins == MSRUN and settings.source(name) for name, flag in FLAGS.items()):
        settings.warnings.append("no --worker_num is given, so 1 rank starts, where msrun would start 8")


def _check_lone_node(settings: Settings) -> None:
    """msrun and c10d pass over the index of a job's only host. A static rendezvous would wait for ever."""
    if settings.source("nproc_per_node", "nnodes") and settings["rdzv_backend"] == "static":
        raise settings.refusal("node_rank", "contradicts a job of one host")
    settings.warnings.append(f"{settings.said('node_rank')} has no effect: all ranks are on this host")


def _dry_ranks(settings: Settings, environment: Mapping[str, str], world: int, local: int) -> range:
    posed, said = settings["sim_rank_id"], settings.said("sim_rank_id")
    if posed in (None, -1) and environment.get("RANK_ID"):
        inherited = read_setting(FLAGS["sim_rank_id"], environment["RANK_ID"], Source.ENVIRONMENT, "RANK_ID")
        posed, said = inherited.value, inherited.said
    if posed not in (None, -1):
        if posed >= world:
            raise UsageError(f"{said} is no rank of this job: the last is {world - 1}")
        return range(posed, posed + 1)
    if local > _MAX_DRY_WORKERS:
        settings.warnings.append(f"a dry run of over {_MAX_DRY_WORKERS} local ranks starts only rank 0")
        return range(1)
    first = max(settings["node_rank"], 0) * local if local < world else 0
    if first >= world:
        raise settings.refusal("node_rank", f"would start at rank {first}, but the last is {world - 1}")
    return range(first, min(first + local, world))
