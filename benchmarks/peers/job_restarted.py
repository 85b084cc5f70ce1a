"""The workload under a launcher that restarts every rank: torchrun, or NVRx's ft_launcher with its heartbeats."""

import os

import torch.distributed as dist
from mlp import build
from workload import HANG_TIMEOUT, args, train_with_checkpoints

# Each attempt needs store keys of its own, or it may read the last one's addresses.
store, rank, size = next(dist.rendezvous("env://"))
attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
attempt.set(f"imported {rank}", "")
attempt.wait([f"imported {other}" for other in range(size)])
timeout = HANG_TIMEOUT if args.fault else None
dist.init_process_group("gloo", store=attempt, rank=rank, world_size=size, timeout=timeout)
if "FT_RANK_MONITOR_IPC_SOCKET" in os.environ:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()
    train_with_checkpoints(*build(args.width), rank, monitor.send_heartbeat)
    monitor.shutdown_workload_monitoring()
else:
    train_with_checkpoints(*build(args.width), rank)
dist.barrier()
dist.destroy_process_group()
