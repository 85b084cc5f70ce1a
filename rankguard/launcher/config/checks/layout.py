"""Which ranks the job has, and which of them this host starts."""

import math
from collections.abc import Mapping

from rankguard.errors import UsageError
from rankguard.launcher.config.flags import FLAGS, MSRUN
from rankguard.launcher.config.options import Layout
from rankguard.launcher.config.sources.rank_counts import choose_counts, ranks_on_a_host
from rankguard.launcher.config.sources.settings import Settings, ValueSource, read_setting
from rankguard.proto.constants import MAX_LOCAL_RANKS, MAX_RANKS

_MAX_DRY_WORKERS = 128


def resolve_layout(settings: Settings, environment: Mapping[str, str]) -> Layout:
    choose_counts(settings)
    level = None if settings["sim_level"] in (None, -1) else settings["sim_level"]
    world, local = _counts(settings)
    if level is not None:
        ranks = _dry_ranks(settings, environment, world, local)
        return Layout(world, local, ranks, level, ranks.start // local, math.ceil(world / local))
    if settings["sim_rank_id"] not in (None, -1):
        raise settings.refusal("sim_rank_id", "needs --sim_level")
    if local > MAX_LOCAL_RANKS:
        name = next(name for name in ("local_worker_num", "nproc_per_node", "worker_num") if settings[name])
        raise settings.refusal(name, f"is above the limit of {MAX_LOCAL_RANKS} ranks on a host")
    if world > MAX_RANKS:
        name = "worker_num" if settings["worker_num"] else "nnodes"
        raise settings.refusal(name, f"is above the limit of {MAX_RANKS:,} ranks in a job")
    if local < world or settings["spares"]:
        return Layout(world, local, range(local), None, _node(settings, world, local), math.ceil(world / local))
    if settings["node_rank"] > 0:
        _check_lone_node(settings)
    return Layout(world, local, range(world), None)


def _node(settings: Settings, world: int, local: int) -> int | None:
    if settings["node_rank"] < 0 or settings["rdzv_backend"] == "c10d":
        return None
    most = (settings["nnodes"] or world - local + 1) + settings["spares"]
    if settings["node_rank"] >= most:
        raise settings.refusal("node_rank", f"is no host of this job: the last can be {most - 1}")
    return int(settings["node_rank"])


def _counts(settings: Settings) -> tuple[int, int]:
    world = settings["worker_num"]
    nodes = settings["nnodes"]
    local = ranks_on_a_host(settings)
    local_name = "nproc_per_node" if settings["nproc_per_node"] else "local_worker_num"
    if not (world or local or nodes):
        _note_default_count(settings)
    local = local or max((world or 1) // (nodes or 1), 1)
    if world and local > world:
        raise settings.refusal(local_name, f"is above {settings.as_written('worker_num')}")
    if world and nodes and nodes * local != world:
        raise settings.refusal("nnodes", f"with {local} on each contradicts {settings.as_written('worker_num')}")
    hosts = nodes or 1
    return world or local * hosts, local


def _note_default_count(settings: Settings) -> None:
    if any(flag.origins == MSRUN and settings.source(name) for name, flag in FLAGS.items()):
        settings.warnings.append("no --worker_num is given, so 1 rank starts, where msrun would start 8")


def _check_lone_node(settings: Settings) -> None:
    """msrun and c10d pass over the index of a job's only host. A static rendezvous would wait for ever."""
    if settings.source("nproc_per_node", "nnodes") and settings["rdzv_backend"] == "static":
        raise settings.refusal("node_rank", "contradicts a job of one host")
    settings.warnings.append(f"{settings.as_written('node_rank')} has no effect: all ranks are on this host")


def _dry_ranks(settings: Settings, environment: Mapping[str, str], world: int, local: int) -> range:
    rank = settings["sim_rank_id"]
    as_written = settings.as_written("sim_rank_id")
    if rank in (None, -1) and environment.get("RANK_ID"):
        inherited = read_setting(FLAGS["sim_rank_id"], environment["RANK_ID"], ValueSource.ENVIRONMENT, "RANK_ID")
        rank = inherited.value
        as_written = inherited.as_written
    if rank not in (None, -1):
        if rank >= world:
            raise UsageError(f"{as_written} is no rank of this job: the last is {world - 1}")
        return range(rank, rank + 1)
    if local > _MAX_DRY_WORKERS:
        settings.warnings.append(f"a dry run of over {_MAX_DRY_WORKERS} local ranks starts only rank 0")
        return range(1)
    first = max(settings["node_rank"], 0) * local if local < world else 0
    if first >= world:
        raise settings.refusal("node_rank", f"would start at rank {first}, but the last is {world - 1}")
    return range(first, min(first + local, world))
