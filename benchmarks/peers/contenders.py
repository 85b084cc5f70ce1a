"""How each contender is set up."""

from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).absolute().parent
RANKS = 4
FAULT_RANK = 2
HANG_SECONDS = 5
CHECKPOINT_EVERY = 10
FAULT_STEP = 25  # halfway between two checkpoints

_RENDEZVOUS = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:29400", "--local_addr=127.0.0.1"]


@dataclass
class Contender:
    words: list
    clean_run: str | None = "torchrun"  # whose bits it is to end in; None if its survivors do not wait for the rank


def rankguard(*flags, ranks=RANKS, job="job_rankguard.py"):
    return ["-m", "rankguard", "run", f"--worker_num={ranks}", *flags, HERE / job]


def torchrun(*flags, ranks=RANKS, module="torch.distributed.run"):
    return ["-m", module, f"--nproc_per_node={ranks}", *_RENDEZVOUS, *flags, HERE / "job_restarted.py"]


_RESTART = ["--max_restarts=3", "--monitor_interval=0.05"]


def torchft(needed, *arguments):
    return [HERE / "supervise_peer.py", "torchft", f"--replicas_needed={needed}", *arguments]


CONTENDERS = {
    "rankguard": Contender(rankguard(f"--hang_timeout={HANG_SECONDS}")),
    "torchrun": Contender(torchrun(*_RESTART)),
    "torchrun, forking": Contender(torchrun(*_RESTART, "--run_path", "--start_method=fork")),
    "torchft": Contender(torchft(RANKS), clean_run="torchft"),  # it sums in its own order
    # The job must last until the replacement has joined the survivors.
    "torchft, 3 replicas suffice": Contender(torchft(RANKS - 1, "--steps=160"), clean_run=None),
    "NVRx ft_launcher": Contender(
        torchrun(
            *_RESTART,
            f"--ft-rank-heartbeat-timeout={HANG_SECONDS}",
            *("--ft-workload-check-interval=0.1", "--workers-stop-timeout=0.1", "--ft-enable-nic-monitor=false"),
            module="nvidia_resiliency_ext.fault_tolerance.launcher",
        )
    ),
    "NVRx in-process": Contender([HERE / "supervise_peer.py", "inprocess"]),
}
