"""The workload under torchft, with one replica group a rank."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from mlp import layers
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport
from workload import args, backward, finished, loss_of

TIMEOUT = timedelta(seconds=60)
model = layers(args.width)
optimizer = torch.optim.AdamW(model.parameters())
sizes = [parameter.numel() for parameter in model.parameters()]
gradients = torch.zeros(sum(sizes))
for parameter, gradient in zip(model.parameters(), gradients.split(sizes), strict=True):
    parameter.grad = gradient.view_as(parameter)


def load(state):
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


rank = int(os.environ["RANK"] or input())  # the spare waits here, with its set-up done
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
group = ProcessGroupGloo(timeout=timedelta(seconds=1))
manager = Manager(
    pg=group,
    load_state_dict=load,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    min_replica_size=args.replicas_needed,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    hostname="127.0.0.1",
    lighthouse_addr=os.environ["TORCHFT_LIGHTHOUSE"],
    replica_id=f"replica_{rank}",
    checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    init_sync=False,
)
while (step := manager.current_step()) < args.steps:
    manager.start_quorum()
    gradients.zero_()
    try:
        backward(loss_of(model, step, rank), step, rank)
        manager.allreduce(gradients).wait()
    except RuntimeError as error:
        manager.wait_quorum()
        manager.report_error(error)
    if manager.errored():
        group.abort()  # or the others would wait for gloo's timeout
    if manager.should_commit():
        optimizer.step()
        finished(manager.current_step() - 1, rank, model)
manager.shutdown()
