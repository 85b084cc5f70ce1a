"""A job whose tensors are large enough to be repaired over NCCL. Its arguments are words that pick a variant."""

import contextlib
import os
import sys

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import faults
import repair_watch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import rankguard

WORDS = set(sys.argv[1:])
WIDTH = 256
STEPS = 6


class Average:
    """An object whose load copies what it is given, with tensors of odd kinds."""

    def __init__(self, device):
        self.tensors = {
            "complex": torch.zeros(WIDTH, WIDTH, dtype=torch.complex64, device=device),
            "flags": torch.zeros(WIDTH, WIDTH + 1, dtype=torch.bool, device=device),
            "short": torch.zeros(WIDTH, WIDTH, dtype=torch.int16, device=device),
            "transposed": torch.zeros(WIDTH, 2 * WIDTH, dtype=torch.bfloat16, device=device).t(),
            "strided": torch.zeros(WIDTH, 2 * WIDTH, device=device)[:, ::2],
        }
        self.on_host = torch.zeros(WIDTH, WIDTH).numpy().copy()

    def add(self, step):
        for tensor in self.tensors.values():
            tensor[step, step + 1] = step + 1
        self.on_host[step] += step

    def state_dict(self):
        return self.tensors | {"on_host": self.on_host}

    def load_state_dict(self, state):
        if faults.due("load"):
            raise RuntimeError("this does not fit")
        for name, tensor in self.tensors.items():
            tensor.copy_(state[name])
        self.on_host[:] = state["on_host"]


def build(device):
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))).to(device)
    layers[0].requires_grad_(False)
    trained = layers[1:]
    if "hsdp" in WORDS:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (dist.get_world_size() // 2, 2), mesh_dim_names=("replicate", "shard"))
        return fully_shard(layers, mesh=mesh), torch.optim.AdamW(trained.parameters(), foreach=False)
    model = DistributedDataParallel(layers)
    if "zero" in WORDS:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return model, ZeroRedundancyOptimizer(trained.parameters(), torch.optim.AdamW)
    return model, torch.optim.AdamW(trained.parameters())


def tensors_of(model, optimizer):
    state = getattr(optimizer, "optim", optimizer).state
    moments = [moment for weight in model.parameters() for moment in state.get(weight, {}).values()]
    return [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in (*model.parameters(), *moments)]


def backward(model, optimizer, step, device):
    faults.trace("tensors", spans=[(tensor.data_ptr(), tensor.nbytes) for tensor in tensors_of(model, optimizer)])
    faults.at("top", step)
    inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step * 10 + dist.get_rank()))
    loss = model(inputs.to(device)).square().mean()
    faults.at("forward", step)
    loss.backward()
    return loss


def update(optimizer, step):
    optimizer.step()
    faults.at("update", step)
    optimizer.zero_grad()


def train(job):
    model, optimizer = build(job.device)
    average = Average(job.device) if "average" in WORDS else None
    job.protect(model=model, optimizer=optimizer, **{"average": average} if average else {})
    faults.weights_to_corrupt[:] = tensors_of(model, optimizer)[2:3]
    for step in job.steps(STEPS):
        with job.attempt() if "block" in WORDS else contextlib.nullcontext():
            backward(model, optimizer, step, job.device)
            with job.update():
                update(optimizer, step)
                if average:
                    average.add(step)
    others = [*average.tensors.values(), torch.from_numpy(average.on_host)] if average else []
    return tensors_of(model, optimizer) + others


def fit(loop):
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    model, optimizer = build(device)
    loop.protect(model=model, optimizer=optimizer)

    def step():
        if not (batches := loop.take(1)):
            return None
        number = int(batches[0])
        loop.begin_update(backward(model, optimizer, number, device))
        update(optimizer, number)
        return "step"

    loop.run({"step": step}, first="step", loaders=[DataLoader(range(STEPS))])
    return tensors_of(model, optimizer)


repair_watch.start(device_bytes=0 if "full" in WORDS else 1 << 40)
torch.use_deterministic_algorithms(True)
if "trainer" in WORDS:
    dist.init_process_group("nccl")
    tensors = rankguard.run_trainer(fit)
else:
    tensors = rankguard.resilient(train)()
faults.save_result("repaired", {"tensors": [tensor.cpu() for tensor in tensors]})
