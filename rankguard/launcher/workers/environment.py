"""A worker's environment: torchrun's variables and msrun's."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path

import psutil

from rankguard.common.rejoining import REJOINS_VARIABLE, TRAINER_VARIABLE
from rankguard.launcher.config.options import Options, thread_default
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import endpoint_of
from rankguard.proto.constants import CONTEXT_VARIABLE
from rankguard.proto.security.token import TOKEN_VARIABLE

_DRY_SITE = Path(__file__).parents[1] / "bootstrap" / "dry_run_site"
_SCHEDULER_VARIABLES = ("MS_ROLE", "MS_SCHED_HOST", "MS_SCHED_PORT", "MS_TOPO_TIMEOUT")


def shared_variables(options: Options) -> dict[str, str]:
    """What is the same for all ranks. Libraries read some of it on import, so the fork server has it too."""
    layout = options.layout
    rendezvous = options.rendezvous
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **thread_default(layout.local_size)}
    ours: dict[str, object] = {
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE", "RANK_SIZE", "MS_WORKER_NUM"), layout.world_size),
        "LOCAL_WORLD_SIZE": layout.local_size,
        "ROLE_NAME": options.environment.role,
        "TORCHELASTIC_RUN_ID": rendezvous.run_id,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(number.name for number in options.shutdown.signals),
        "TORCHELASTIC_USE_AGENT_STORE": False,
        **options.bindings.variables,
    }
    withheld = [TOKEN_VARIABLE, CONTEXT_VARIABLE]
    if options.environment.rank_table:
        ours["RANK_TABLE_FILE"] = options.environment.rank_table
    if layout.is_dry_run:
        ours["MS_SIMULATION_LEVEL"] = layout.sim_level
        ours["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_DRY_SITE), os.environ.get("PYTHONPATH")]))
        withheld += _SCHEDULER_VARIABLES
    else:
        ours["MS_ROLE"] = "MS_WORKER"
        ours["MS_SCHED_HOST"] = rendezvous.host if rendezvous.multi_host else rendezvous.address
        ours["MS_TOPO_TIMEOUT"] = round(rendezvous.arrival_seconds)
        withheld.append("MS_SIMULATION_LEVEL")
    merged = {**defaults, **os.environ, **_as_text(ours)}
    return {name: value for name, value in merged.items() if name not in withheld}


def own_variables(options: Options, rank: int, start: pb.Start, error_file: Path) -> dict[str, str]:
    local_rank = options.layout.local_rank(rank)
    own: dict[str, object] = {
        **dict.fromkeys(("RANK", "ROLE_RANK", "RANK_ID", "MS_NODE_ID"), rank),
        **dict.fromkeys(("LOCAL_RANK", "DEVICE_ID"), local_rank),
        "GROUP_RANK": options.layout.node or 0,
        "GROUP_WORLD_SIZE": options.layout.nodes,
        "MASTER_ADDR": start.store.address,
        "MASTER_PORT": start.store.port,
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or _interface_of(options.rendezvous.address),
        "TORCHELASTIC_RESTART_COUNT": start.restart_count,
        "TORCHELASTIC_MAX_RESTARTS": start.max_restarts,
        "TORCHELASTIC_ERROR_FILE": error_file,
    }
    if start.rejoins:
        own[REJOINS_VARIABLE] = 1
    if options.scan.protects_trainer:
        own[TRAINER_VARIABLE] = 1
    if not options.layout.is_dry_run:
        own["MS_SCHED_PORT"] = options.rendezvous.controller_port or start.store.port
    if "jax" in options.scan.frameworks and not options.scan.names_the_api and not options.layout.is_dry_run:
        own |= _for_jax(
            rank, 0 if options.environment.visible_devices else local_rank, options.layout.world_size, start.store
        )
    if options.environment.visible_devices:
        own |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": options.environment.visible_devices[local_rank]}
    if cpus := options.bindings.of(local_rank)[0]:
        own["MSRUN_CPU_LIST"] = ",".join(map(str, cpus))
    return _as_text(own)


def own_variable_names(options: Options) -> list[str]:
    return [*own_variables(options, options.layout.ranks.start, pb.Start(), Path()), CONTEXT_VARIABLE]


def _for_jax(rank: int, local_rank: int, world_size: int, store: pb.Endpoint) -> dict[str, object]:
    """`jax.distributed.initialize()` takes ranks only from a cluster that it knows, and asks for Open MPI first."""
    endpoint = endpoint_of(store.address, store.port)
    return {
        **dict.fromkeys(("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"), endpoint),
        "OMPI_MCA_orte_hnp_uri": f"0.0;tcp://{endpoint}",
        "OMPI_COMM_WORLD_SIZE": world_size,
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_LOCAL_RANK": local_rank,
    }


@functools.cache
def _interface_of(address: str) -> str:
    """Left to itself, gloo uses what the host's name resolves to, which other hosts may not reach."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(one.address == address for one in own)), "lo")


def _as_text(variables: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}
