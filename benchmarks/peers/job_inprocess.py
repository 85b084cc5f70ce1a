"""The workload under NVRx's in-process restart, where a fifth process is the hot spare."""

import gc
import os
from datetime import timedelta

import torch._dynamo  # noqa: F401 (or the spare would import it inside the recovery)
import torch.distributed as dist
from contenders import RANKS
from mlp import build
from nvidia_resiliency_ext import inprocess
from nvidia_resiliency_ext.inprocess.abort import Abort
from nvidia_resiliency_ext.inprocess.rank_assignment import FillGaps, MaxActiveWorldSize
from workload import HANG_TIMEOUT, args, train_with_checkpoints

OFTEN = timedelta(seconds=0.05)


class DestroyGroup(Abort):
    """NVRx's own looks for a CUDA backend."""

    def __call__(self, state):
        if dist.is_initialized():
            dist.destroy_process_group()
        return state


@inprocess.Wrapper(
    store_kwargs={"port": int(os.environ["MASTER_PORT"]) + 1},
    abort=DestroyGroup(),
    rank_assignment=inprocess.Compose(MaxActiveWorldSize(RANKS), FillGaps()),
    monitor_thread_interval=OFTEN,
    monitor_process_interval=OFTEN,
    heartbeat_interval=2 * OFTEN,
    progress_watchdog_interval=OFTEN,
    last_call_wait=OFTEN,
    termination_grace_time=2 * OFTEN,
    soft_timeout=0.9 * HANG_TIMEOUT,
    hard_timeout=HANG_TIMEOUT,
)
def train(call: inprocess.CallWrapper = None):
    rank = int(os.environ["RANK"])
    attempt = dist.PrefixStore(str(call.iteration), store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=RANKS, timeout=timedelta(seconds=1))
    train_with_checkpoints(*build(args.width), rank)
    dist.barrier()
    dist.destroy_process_group()


store, *_ = next(dist.rendezvous("env://"))
gc.freeze()  # its restart collects garbage, and takes twice as long without this
train()
