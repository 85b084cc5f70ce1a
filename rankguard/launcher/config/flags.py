"""Every option, once. The command line, the environment, the config file, --help and the manual all read this."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass

from rankguard.common.quantities import parse_duration
from rankguard.launcher.config import binding_values, torchrun_values
from rankguard.launcher.config import values as v
from rankguard.proto.addresses import METRICS_ADDR, METRICS_PORT

MSRUN = ("msrun",)
TORCHRUN = ("torchrun",)
BOTH = ("msrun", "torchrun")
OURS = ()
_WITHOUT_PET = ("logs_specs", "numa_binding")


@dataclass(frozen=True)
class Flag:
    name: str
    origins: tuple[str, ...]  # the launchers that have it too
    metavar: str  # empty for a switch
    parse: Callable[[str], object]
    help: str
    default: str | None = None  # as it would be typed
    otherwise: str = ""  # what holds where there is no such default, in words
    short: str = ""
    variable: str = ""
    repeats: bool = False  # its values add up

    @property
    def variables(self) -> list[str]:
        names = []
        if "torchrun" in self.origins and self.name not in _WITHOUT_PET:
            names.append(f"PET_{self.name.upper()}")
        if self.variable:
            names.append(self.variable)
        return names


# fmt: off
SECTIONS: dict[str, tuple[Flag, ...]] = {
    "Ranks": (
        Flag("worker_num", MSRUN, "N", v.whole_number(1),
             "Ranks in the job.", otherwise="--local_worker_num, else 1"),
        Flag("local_worker_num", MSRUN, "N", v.whole_number(1),
             "Ranks on this host, up to 1,024. Hosts may differ in it.", otherwise="--worker_num"),
        Flag("nproc_per_node", TORCHRUN, "N", torchrun_values.process_count,
             "Ranks on this host: a number, or one for each cpu, gpu or xpu; auto counts accelerators, else CPUs."),
        Flag("nnodes", TORCHRUN, "N", torchrun_values.node_count,
             "Hosts, not counting spares. A range MIN:MAX is refused unless both are equal."),
        Flag("node_rank", BOTH, "N", v.whole_number(-1),
             "This host's place in the order of ranks. -1 takes a free one, and so does any under c10d.", "-1"),
        Flag("rank_table_file", MSRUN, "FILE", v.path,
             "A rank table. It is checked against the counts, and exported as RANK_TABLE_FILE."),
        Flag("role", TORCHRUN, "NAME", v.word, "Exported as ROLE_NAME, and part of --tee's prefix.", "default"),
        Flag("virtual_local_rank", TORCHRUN, "", v.switch,
             "Gives each worker LOCAL_RANK=0, and only its own GPU in CUDA_VISIBLE_DEVICES."),
    ),
    "Rendezvous": (
        Flag("master_addr", BOTH, "HOST", v.word,
             "The host that runs the controller. A job on one host keeps to loopback.", "127.0.0.1"),
        Flag("master_port", BOTH, "PORT", v.port,
             "The controller's port. On one host, for a script without rankguard's API, its MASTER_PORT instead.",
             otherwise="a free one; on several hosts 8118, or 29500 with torchrun's flags"),
        Flag("rdzv_backend", TORCHRUN, "NAME",
             v.one_of("static", "c10d", otherwise="is not supported (no etcd rendezvous or plug-in is); "),
             "static or c10d.", "static"),
        Flag("rdzv_endpoint", TORCHRUN, "HOST[:PORT]", v.endpoint,
             "Replaces --master_addr and --master_port. With c10d the port is the controller's, and 29400 by default."),
        Flag("rdzv_id", TORCHRUN, "ID", v.word_if_any,
             "Exported as TORCHELASTIC_RUN_ID. All hosts must agree on it.",
             otherwise="a random one; on several hosts none"),
        Flag("rdzv_conf", TORCHRUN, "KEY=VALUE,...", torchrun_values.rendezvous_wait,
             "timeout or join_timeout stands in for --cluster_time_out. c10d's other settings have no effect."),
        Flag("standalone", TORCHRUN, "", v.switch, "Free ports and a random id, whatever the other flags here say."),
        Flag("local_addr", TORCHRUN, "HOST", v.word, "The address at which other hosts reach this one.",
             otherwise="the one that reaches the controller"),
        Flag("cluster_time_out", MSRUN, "DURATION", parse_duration,
             "How long the job waits for a rank, a host or its controller. Negative means for ever.", "10m"),
    ),
    "Several hosts": (
        Flag("spares", OURS, "N", v.whole_number(0), "How many more hosts may wait, to take a lost one's ranks.", "0"),
        Flag("health_check", OURS, "COMMAND", v.command,
             "A shell command that must succeed before this host joins, and again before a spare takes ranks."),
        Flag("gpu_check_timeout", OURS, "DURATION", v.duration,
             "How long NVML may take over [a check of the GPUs](gpus.md). 0 leaves them unchecked.", "60s"),
        Flag("host_timeout", OURS, "DURATION", v.duration, "Silence after which a host counts as lost.", "2.5s"),
        Flag("controller", OURS, "HOST:PORT", v.endpoint,
             "Where `rankguard controller` runs. No host then starts one.", otherwise="MS_TFT_IP and MS_TFT_PORT"),
        Flag("encrypt_state", OURS, "", v.switch,
             "Encrypts state on its way to a buddy or a repaired rank, [at a cost](security.md#encrypting-state).",
             variable="RANKGUARD_ENCRYPT_STATE"),
        Flag("tls_cert", OURS, "FILE", v.path,
             "A certificate in PEM for the controller, in place of the one made from the token.",
             variable="RANKGUARD_TLS_CERT"),
        Flag("tls_key", OURS, "FILE", v.path,
             "Its key, on the host that runs the controller.", variable="RANKGUARD_TLS_KEY"),
        Flag("tls_ca", OURS, "FILE", v.path,
             "The authority that signed it.", otherwise="--tls_cert", variable="RANKGUARD_TLS_CA"),
    ),
    "The task": (
        Flag("module", TORCHRUN, "", v.switch, "TASK is a module, as for python -m.", short="m"),
        Flag("no_python", TORCHRUN, "", v.switch, "TASK is a program, whatever it looks like."),
        Flag("run_path", TORCHRUN, "", v.switch, "TASK is a Python script, whatever it looks like."),
        Flag("preload", OURS, "MODULES", v.names,
             "Modules for the fork server to import beside torch. They must not start a device.", repeats=True),
        Flag("no_preload", OURS, "", v.switch, "Starts each worker as a fresh interpreter."),
        Flag("no_standby", OURS, "", v.switch, "Runs no line of the script in a process that has no rank yet."),
        Flag("start_method", TORCHRUN, "METHOD", v.one_of("spawn", "fork", "forkserver"),
             "spawn, fork or forkserver. A script starts the same way under each, as it does in torchrun.", "spawn"),
        Flag("sim_level", MSRUN, "LEVEL", v.whole_number(-1, 3),
             "0 to 3 make it a dry run, on torch's fake process group. The levels act alike.",
             otherwise="off", variable="MS_SIMULATION_LEVEL"),
        Flag("sim_rank_id", MSRUN, "RANK", v.whole_number(-1),
             "In a dry run, starts only this rank.", otherwise="RANK_ID, else all"),
    ),
    "Faults and the end": (
        Flag("max_restarts", TORCHRUN, "N", v.whole_number(0),
             "Recoveries allowed without progress; without the API, restarts of all ranks.",
             otherwise="3, or 0 without the API"),
        Flag("inject", OURS, "KIND:RANK:STEP", v.injections,
             "Injects one fault at the top of that step: exit (SIGKILL; also kill), device, communication "
             "(also link), memory, user, result or hang. It needs a loop of a resilient function.", repeats=True),
        Flag("monitor_interval", TORCHRUN, "DURATION", v.duration,
             "Any interval is met: a worker's exit is noticed at once, with no polling."),
        Flag("signals_to_handle", TORCHRUN, "SIGNALS", v.signals,
             "Signals that are passed on to the workers, and end the job.", "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
        Flag("shutdown_timeout", TORCHRUN, "DURATION", v.duration,
             "Time for a save after a signal, and for workers to end before SIGKILL.",
             otherwise="30s after a signal, 1s after a failure", variable="TORCH_ELASTIC_SHUTDOWN_TIMEOUT"),
        Flag("stop_signal", OURS, "SIGNALS", v.signals,
             "Signals that act as SIGTERM does: a job that uses the API saves, and exits with 75."),
        Flag("join", MSRUN, "BOOL", v.truth, "False returns at once, and leaves the job in the background.", "True"),
    ),
    "Saved state": (
        Flag("checkpoint_dir", OURS, "DIR", v.path,
             "Where checkpoints go. The job resumes from the newest whole one there.",
             otherwise="a new folder in --log_dir, which no launch resumes from by itself"),
        Flag("resume_from", OURS, "PATH", v.path,
             "A checkpoint, or a folder of them, to start from, unless --checkpoint_dir has one that descends from it. "
             "It is never changed."),
        Flag("restart_epoch", OURS, "", v.switch,
             "Starts the epoch again if the loader cannot find its place on another number of ranks."),
        Flag("skip_steps", OURS, "A:B", v.step_ranges,
             "Passes over the batches of steps A to B-1, as `continue` would.", repeats=True),
        Flag("checkpoint_every", OURS, "PERIOD", v.period,
             "Steps, a duration such as 10m, off, or auto, which follows the cost of a save and the rate of faults.",
             otherwise="30m with --checkpoint_dir, else off"),
        Flag("checkpoint_keep", OURS, "N", v.whole_number(1), "How many checkpoints are kept.", "3"),
        Flag("snapshot_every", OURS, "PERIOD", v.period,
             "The same for snapshots in host memory. auto keeps their stall near 0.5% of the time, "
             "with at most 10 minutes between two.",
             otherwise="TRE_SNAPSHOT_STEPS, else auto"),
    ),
    "Bad results and hangs": (
        Flag("audit_every", OURS, "PERIOD", v.period,
             "Compares the replicas this often and before each save, and rolls back if one is corrupt. auto keeps the "
             "cost under 0.5% of the time.", otherwise="auto with mode TRE, else off"),
        Flag("spike_factor", OURS, "FACTOR", v.factor,
             "A scalar passed to update() is a bad result if it is this many times its recent median.",
             otherwise="off"),
        Flag("max_skipped_batches", OURS, "N", v.whole_number(0),
             "How many batches may be skipped for giving a bad result every time.", "0"),
        Flag("hang_timeout", OURS, "DURATION", v.duration,
             "Time without progress that makes a hang. 0 turns off all three limits.",
             otherwise="10 times the longest step so far, and at least 60 s"),
        Flag("setup_timeout", OURS, "DURATION", v.duration,
             "The same outside the function's loops, and for a save.", otherwise="30m"),
        Flag("first_step_timeout", OURS, "DURATION", v.duration,
             "The same for the first step of each loop and of each recovery.", otherwise="30m"),
    ),
    "Output": (
        Flag("log_dir", BOTH, "DIR", v.path, "Where the logs go. Its files are appended to. /dev/null keeps none.",
             "rankguard_logs"),
        Flag("worker_log_name", MSRUN, "STEM", v.file_stem,
             "A rank's log is STEM_RANK.log. {ip} and {hostname} are filled in.", "worker"),
        Flag("tail_worker_log", MSRUN, "RANKS", v.ranks, "The ranks that reach the console, as in 0,3.",
             otherwise="all"),
        Flag("local_ranks_filter", TORCHRUN, "RANKS", v.ranks, "The same, by local rank.", otherwise="all"),
        Flag("redirects", TORCHRUN, "STREAMS", torchrun_values.streams,
             "Streams that go to files only: 1 stdout, 2 stderr, 3 both; or by local rank, as in 0:1,1:2.",
             "0", short="r"),
        Flag("tee", TORCHRUN, "STREAMS", torchrun_values.streams,
             "Streams that go to files and, behind a prefix, to the console.", "0", short="t"),
        Flag("duplicate_stdout_filters", TORCHRUN, "TEXTS", torchrun_values.phrases,
             "Lines of stdout that hold one of these are copied to filtered_stdout.log. Two commas stand for one."),
        Flag("duplicate_stderr_filters", TORCHRUN, "TEXTS", torchrun_values.phrases,
             "The same, for stderr and filtered_stderr.log."),
        Flag("logs_specs", TORCHRUN, "NAME", v.one_of("default", otherwise="is a plug-in, which is not supported; "),
             "Only default. Plug-ins are refused.", "default"),
        Flag("event_log_handler", TORCHRUN, "NAME",
             v.one_of("null", "console", otherwise="is a plug-in, which is not supported; "),
             "null or console; under both, events go to the console and events.jsonl. Plug-ins are refused.", "null"),
    ),
    "Monitoring": (
        Flag("metrics_port", OURS, "PORT", v.port,
             "The controller serves Prometheus metrics there. 0 turns them off.",
             otherwise="off", variable=METRICS_PORT),
        Flag("metrics_addr", OURS, "HOST", v.word,
             "The address for them; 0.0.0.0 is all of the host's. They need no token.",
             "127.0.0.1", variable=METRICS_ADDR),
    ),
    "Binding": (
        Flag("bind_core", MSRUN, "BOOL|JSON", binding_values.device_map,
             "Binds each worker to CPUs: its share of them, or those that the JSON names.", "False"),
        Flag("bind_numa", MSRUN, "BOOL|JSON|FILE", binding_values.device_map_or_file,
             "Binds each worker's memory and CPUs to NUMA nodes.", "False"),
        Flag("numa_binding", TORCHRUN, "MODE", v.one_of("node", "socket", "exclusive", "core-complex"),
             "Binds each worker to CPUs near its GPU: node, socket, exclusive or core-complex."),
    ),
    "Options from a file": (
        Flag("config", OURS, "FILE", v.path, "A YAML file whose keys are these options' names."),
    ),
}
# fmt: on

FLAGS = {flag.name: flag for flags in SECTIONS.values() for flag in flags}


def canonical(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


def suggestion(name: str, dashes: str) -> str:
    close = difflib.get_close_matches(name.lower()[:60], FLAGS, n=1)
    return f"did you mean {dashes}{close[0]}?" if close else "`rankguard run --help` lists them"
