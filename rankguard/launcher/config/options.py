"""A job's options once they are checked. The rest of the launcher needs nothing else from this package."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rankguard.common.modes import Modes
from rankguard.launcher.config.torchrun_values import StreamChoice
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import USUAL_GRACE_SECONDS
from rankguard.proto.security.tls import Tls

SCHEDULER = "scheduler"  # msrun's name for the controller, in a binding

Ids = dict[str, frozenset[int]]  # of CPUs or NUMA nodes, by `deviceN` or `scheduler`


@dataclass(frozen=True)
class UserTask:
    """What each worker runs: TASK on the command line."""

    name: str
    command: tuple[str, ...]
    # What follows `python`, if this interpreter runs a script or module, and a forked worker therefore can.
    python_arguments: tuple[str, ...] = ()


@dataclass
class ScriptScan:
    """What the script's source shows before it runs."""

    names_the_api: bool = False  # tells how to treat a death before any rank calls the function
    protects_trainer: bool = False  # it or a module beside it does, and none has a resilient function
    needs_framework: bool = True
    frameworks: tuple[str, ...] = ("torch",)  # with their libraries, as the script and its modules import them
    tunes_compiler: bool = False  # torch._dynamo reads its variables on import, long after `import torch`
    presets: dict[str, str] = field(default_factory=dict)  # set before any import, so the fork server can have them too
    libraries: tuple[pb.LibraryImport, ...] = ()
    later_libraries: pb.LibraryImport | None = None  # None if the fork server is to import none
    why_not_forked: str = ""  # why no fork server can be right for this script


@dataclass(frozen=True)
class Layout:
    """The job's ranks and hosts, and this host's share."""

    world_size: int
    local_size: int
    ranks: range  # those that start here; on several hosts the controller has the last word
    sim_level: int | None  # None unless this is a dry run
    node: int | None = None  # this host's index
    nodes: int = 1

    @property
    def is_dry_run(self) -> bool:
        return self.sim_level is not None

    def local_rank(self, rank: int) -> int:
        return rank % self.local_size if self.is_dry_run else rank - self.ranks.start


@dataclass(frozen=True)
class RendezvousOptions:
    host: str  # the controller's, as --tls_cert must name it
    controller_port: int  # 0 for any free one
    port_option: str
    run_id: str
    arrival_seconds: float  # negative for ever
    host_seconds: float
    tls: Tls
    address: str = ""  # this host's; if empty, the one that reaches the controller
    named_address: str = ""  # for a log's name, if that is another
    store_port: int = 0  # of a script that forms its own group; 0 for any free one
    spares: int = 0
    encrypts_state: bool = False
    multi_host: bool = False  # the job is open to other hosts
    external_controller: bool = False  # `rankguard controller` serves it


@dataclass(frozen=True)
class OutputOptions:
    log_dir: Path
    log_stem: str  # may have {ip} in it
    tailed: frozenset[int] | None  # the ranks that reach the console
    filtered: frozenset[int] | None  # the same, by local rank
    redirects: StreamChoice
    tee: StreamChoice
    filters: Mapping[int, list[str]]  # by descriptor
    prefix_template: str
    shared_console: bool  # all hosts' consoles end in one place


@dataclass
class Bindings:
    """The CPUs and NUMA nodes of each process."""

    devices: list[str] = field(default_factory=list)  # each local rank's key
    cpus: Ids = field(default_factory=dict)
    memory: Ids = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    def of(self, local_rank: int) -> tuple[list[int], list[int]]:
        """Its CPUs and its NUMA nodes. An empty list leaves it free."""
        key = self.devices[local_rank] if self.devices else ""
        return sorted(self.cpus.get(key, ())), sorted(self.memory.get(key, ()))


@dataclass(frozen=True)
class ProtectionOptions:
    """Snapshots, checkpoints, audits and hang timeouts."""

    job: pb.JobSpec  # only the fields about this
    named_folder: Path | None
    resume_from: Path | None
    keep: int
    history_file: Path | None
    asked_for: str  # one of these options, if the user gave any

    @property
    def schedule(self) -> pb.Schedule:
        return self.job.schedule


@dataclass(frozen=True)
class ShutdownOptions:
    """The signals that end the job, and the time that workers get to end."""

    signals: tuple[signal.Signals, ...]
    stop_signals: tuple[signal.Signals, ...]  # those of them on which the job saves
    seconds: float | None

    def grace(self, default: float) -> float:
        return default if self.seconds is None else self.seconds

    @property
    def save_seconds(self) -> float:
        """After a signal."""
        return self.grace(USUAL_GRACE_SECONDS)


@dataclass(frozen=True)
class HealthOptions:
    """The checks of this host."""

    command: str | None
    gpu_check_seconds: float  # 0 leaves the GPUs unwatched


@dataclass(frozen=True)
class EnvironmentOptions:
    """What is only passed on to the workers, in their variables."""

    role: str
    rank_table: Path | None
    visible_devices: tuple[str, ...] | None  # by local rank, for --virtual_local_rank


@dataclass(frozen=True)
class Options:
    task: UserTask
    scan: ScriptScan
    layout: Layout
    rendezvous: RendezvousOptions
    metrics: tuple[str, int] | None
    output: OutputOptions
    bindings: Bindings
    modes: Modes
    protection: ProtectionOptions
    shutdown: ShutdownOptions
    health: HealthOptions
    environment: EnvironmentOptions
    max_restarts: int | None
    injections: tuple[pb.Injection, ...]
    imports_api: bool  # the task's source does, at some depth; it is searched only for --inject and --resume_from
    preload: tuple[str, ...] | None  # beside the framework; None for no fork server at all
    standby: bool  # a replacement may run the script before it has a rank
    join: bool
    warnings: tuple[str, ...]

    @property
    def uses_api(self) -> bool:
        return self.scan.names_the_api and not self.layout.is_dry_run

    @property
    def log_stem(self) -> str:
        return self.output.log_stem.replace("{ip}", self.rendezvous.named_address or self.rendezvous.address)

    def shows(self, rank: int) -> bool:
        tailed = self.output.tailed
        filtered = self.output.filtered
        return (tailed is None or rank in tailed) and (filtered is None or self.layout.local_rank(rank) in filtered)

    def with_address(self, address: str) -> "Options":
        return replace(self, rendezvous=replace(self.rendezvous, address=address))

    def with_slot(self, ranks: range, node: int, nodes: int) -> "Options":
        if self.layout.is_dry_run:
            return self
        return replace(self, layout=replace(self.layout, ranks=ranks, node=node, nodes=nodes))


def thread_default(local_size: int) -> dict[str, str]:
    """As torchrun has it. The thread count changes the bits of sums."""
    return {"OMP_NUM_THREADS": "1"} if local_size > 1 else {}
