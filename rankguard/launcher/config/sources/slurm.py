"""Under srun, the options that the user left open come from the job step. Each of its nodes runs one launcher."""

import contextlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from rankguard.errors import UsageError
from rankguard.faults.phrases import count
from rankguard.launcher.config import values
from rankguard.launcher.config.sources.controller_variables import controller_from
from rankguard.launcher.config.sources.rank_counts import choose_counts, ranks_on_a_host
from rankguard.launcher.config.sources.settings import Settings

_PORTS = range(20000, 29000)  # below torchrun's, and below those that the kernel hands out
# Jobs that run side by side have close numbers, so a job's next step or requeue goes far off.
_STEP_STRIDE = 3433
_REQUEUE_STRIDE = 1031
_LARGEST_ID = 2**32 - 1
_RANGES = r"\[(\d+)[\d,-]*\]"


@dataclass(frozen=True)
class SlurmStep:
    name: str
    nodes: int
    tasks: int
    node: int
    gpus: int  # on this node
    cpus: int  # likewise, or 0 if Slurm does not say
    first_host: str
    port: int


def fill_from_slurm(settings: Settings, environment: Mapping[str, str]) -> bool:
    """Says whether the job is a step's."""
    choose_counts(settings)
    names_controller = settings.source("master_addr", "rdzv_endpoint", "controller") or controller_from(environment)
    if settings["standalone"] or (names_controller and settings.source("worker_num", "nnodes")):
        return False  # such a job may span several steps, or share one
    if not (step := _read_step(environment)):
        if environment.get("SLURM_JOB_NUM_NODES", "1") != "1":
            settings.warnings.append(
                f"Slurm gave this job {environment['SLURM_JOB_NUM_NODES']} nodes, but only this one is used; "
                "for all, start it with `srun --ntasks-per-node=1 rankguard run`"
            )
        return False
    if step.tasks > step.nodes:
        raise UsageError(
            f"srun started {step.tasks} launchers, and a node takes one, which starts all its ranks: give srun "
            "--ntasks-per-node=1 and no larger --ntasks. With --standalone, each task is a job of its own"
        )
    hosts = _working_hosts(settings, step)
    _fill_counts(settings, hosts, step.gpus)
    if len(os.sched_getaffinity(0)) <= step.cpus < step.gpus:  # not every site holds a step to its CPUs
        settings.warnings.append(
            f"Slurm gives this node's {step.gpus} GPUs only {count(step.cpus, 'CPU')}, so the ranks will be slow; give "
            "srun --cpus-per-gpu, or run it under `salloc --exclusive`"
        )
    settings.offer("rdzv_id", step.name)
    if step.nodes > 1:
        settings.offer("spares", step.nodes - hosts)
        settings.offer("master_addr", step.first_host)
        settings.offer("master_port", step.port)
        # With no index, a spare also stands in for a node that never joins, such as one that fails its health check.
        settings.offer("node_rank", step.node if step.node < hosts else -1)
    return True


def first_host(node_list: str) -> str:
    """`rack[1-2]n[07,09-12],login` begins with rack1n07."""
    if not (first := re.match(rf"(?:[\w.-]|{_RANGES})+(?=,|$)", node_list)):
        raise UsageError(f"SLURM_STEP_NODELIST={node_list[:120]} is not a list of nodes")
    return re.sub(_RANGES, r"\1", first[0])


def _read_step(environment: Mapping[str, str]) -> SlurmStep | None:
    def number(name: str, least: int = 0, default: str = "") -> int:
        try:
            return values.whole_number(least, _LARGEST_ID)(text := environment.get(name, default))
        except ValueError as problem:
            raise UsageError(f"{name}={text[:120]} {problem}; under srun, Slurm sets it") from None

    if not environment.get("SLURM_STEP_NODELIST") or _is_typed_into_a_shell(environment) or _is_in_a_batch_script():
        return None
    job = number("SLURM_JOB_ID")
    step = number("SLURM_STEP_ID")
    place = job + _STEP_STRIDE * step + _REQUEUE_STRIDE * number("SLURM_RESTART_COUNT", default="0")
    return SlurmStep(
        name=f"slurm-{job}.{step}",
        nodes=number("SLURM_STEP_NUM_NODES", 1),
        tasks=number("SLURM_STEP_NUM_TASKS", 1),
        node=number("SLURM_NODEID"),
        gpus=number("SLURM_GPUS_ON_NODE", default="0"),
        cpus=number("SLURM_CPUS_ON_NODE", default="0"),
        first_host=first_host(environment["SLURM_STEP_NODELIST"]),
        port=_PORTS[place % len(_PORTS)],
    )


def _is_typed_into_a_shell(environment: Mapping[str, str]) -> bool:
    """`srun --pty bash` is a step too, but no other node hears what is typed there."""
    return (
        "SLURM_PTY_PORT" in environment  # not enough alone: a job that is submitted from that shell inherits it
        and psutil.Process().terminal() is not None
        and environment.get("SLURM_TASK_PID") != str(os.getpid())
    )


def _is_in_a_batch_script() -> bool:
    """One that was submitted from a step keeps all that step's variables. Only its daemon's title tells."""
    with contextlib.suppress(psutil.Error):
        titles = (" ".join(parent.cmdline()) for parent in psutil.Process().parents())
        return any(re.match(r"slurmstepd: \[\d+\.batch\]", title) for title in titles)
    return False


def _working_hosts(settings: Settings, step: SlurmStep) -> int:
    """The step's other nodes are spares."""
    world = settings["worker_num"]
    local = ranks_on_a_host(settings)
    if settings["nnodes"]:
        option = "nnodes"
        hosts = int(settings["nnodes"])
    elif world and local:
        option = "worker_num"
        hosts = math.ceil(world / local)
    elif (hosts := step.nodes - int(settings["spares"])) > 0:
        return hosts
    else:
        raise settings.refusal("spares", f"leaves no node to train on: srun has {step.nodes}")
    if hosts > step.nodes:
        problem = (
            f"needs {hosts} hosts, but srun has {step.nodes}; if others join, or differ in size, give --master_addr"
        )
        raise settings.refusal(option, problem)
    return hosts


def _fill_counts(settings: Settings, hosts: int, gpus: int) -> None:
    """In the words that the user began with, msrun's or torchrun's: the others would be silenced."""
    world = settings["worker_num"]
    local = ranks_on_a_host(settings)
    if world and not local:
        if world % hosts:
            raise settings.refusal("worker_num", f"cannot be shared evenly among {hosts} of srun's nodes")
        settings.offer("local_worker_num", world // hosts)
    elif settings["local_worker_num"]:
        settings.offer("worker_num", hosts * settings["local_worker_num"])
    elif not world:
        settings.offer("nnodes", hosts)
        settings.offer("nproc_per_node", gpus or 1)
