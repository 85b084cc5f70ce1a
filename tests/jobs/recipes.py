"""Training jobs in the styles that users write. Each returns what must end in the same bits."""

import copy
import importlib
import itertools
import random
from contextlib import nullcontext

import faults
import numpy as np
import torch
import torch.distributed as dist
from faults import at, trace
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info, random_split

WIDTH = 48
RECIPES = {}


def recipe(function):
    RECIPES[function.__name__] = function
    return function


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def next_draws():
    return [torch.rand(1).item(), np.random.rand(), random.random()]


class Noisy(Dataset):
    """Augments with every kind of generator."""

    def __init__(self, size):
        self.inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(1))
        self.own = np.random.default_rng(2)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        worker = get_worker_info()
        noise = np.random.rand() + random.gauss(0, 1) + self.own.random() + (worker.id if worker else 0)
        return self.inputs[index] + 0.1 * (torch.randn(8) + noise), index % 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # Declared out of order, so that DDP's rebuilt buckets differ from its first ones.
        self.head = nn.Linear(WIDTH, 3)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(8, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.2))
        self.middle = nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs, step=None):
        hidden = self.body(self.frozen(inputs))
        at("forward", step)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: at("backward", step))
        return self.head(self.middle(hidden).tanh())


def wrap(model, **options):
    faults.weights_to_corrupt[:] = model.parameters()
    return DistributedDataParallel(model, bucket_cap_mb=0.004, **options)


def sharded_loader(dataset, collate=None, **options):
    return DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset, seed=3), collate_fn=collate, **options)


def loss_of(model, batch, step=None):
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs, step), labels)


def simple_steps(job, loop, model, optimizer):
    for step, batch in loop:
        at("top", step)
        loss = loss_of(model, batch, step)
        loss.backward()
        at("vote", step)
        with job.update(loss):
            optimizer.step()
            at("update", step)
            optimizer.zero_grad()
            trace("update", step=step)
        at("tail", step)


@recipe
def standard(job):
    """Batch norm, dropout, a frozen layer, a schedule, a moving average, validation, and a random split."""
    at("setup")
    seed_all(job.rank)
    train, held_out = random_split(Noisy(36 * job.world_size), [32 * job.world_size, 4 * job.world_size])

    def collate(samples):
        at("load", job.step)
        return torch.utils.data.default_collate(samples)

    model = wrap(Net())
    average = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    faults.optimizers[:] = [optimizer]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=41)
    state = job.protect(
        model=model, average=average, optimizer=optimizer, schedule=schedule, seen=0, scores=[], mine=job.per_rank(0.0)
    )
    at("protected")

    def validate():
        model.eval()
        with torch.no_grad():
            score = sum(loss_of(model, batch) for batch in DataLoader(held_out, batch_size=8))
        at("every", job.step)
        if not faults.due("skip_collective", job.step):
            dist.all_reduce(score)
        model.train()
        with job.update(score):
            state.scores.append(score.item())
            at("every_update", job.step)

    job.every(validate, epochs=1)
    job.every(lambda: (at("log", job.step), trace("log", step=job.step)), steps=5)
    for step, batch in job.batches(sharded_loader(train, collate), epochs=5):
        at("top", step)
        loss = loss_of(model, batch, step)
        if faults.due("nan", step):
            loss = loss * torch.nan
        if faults.due("spike", step):
            loss = loss * 1000
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        state.mine += loss.item()
        at("vote", step)
        with job.update(loss, norm):
            optimizer.step()
            at("update", step)
            schedule.step()
            optimizer.zero_grad()
            average.update_parameters(model.module)
            state.seen += len(batch[0])
            trace("update", step=step)
        at("tail", step)
    at("end")
    return {
        "model": model, "average": average, "optimizer": optimizer, "schedule": schedule,
        "values": [state.seen, state.scores, state.mine, job.step, job.epoch],
    }  # fmt: skip


@recipe
def accumulation(job):
    """no_sync windows, a short last one, and a GradScaler that backs off and grows."""
    seed_all(job.rank)
    model = wrap(Net(), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    state = job.protect(model=model, optimizer=optimizer, schedule=schedule, scaler=scaler, history=[])
    shuffler = torch.Generator().manual_seed(job.rank)
    loader = DataLoader(Noisy(40), batch_size=4, shuffle=True, generator=shuffler)
    for step, window in job.batches(loader, epochs=4, per_step=3):
        for index, batch in enumerate(window):
            with model.no_sync() if index < len(window) - 1 else nullcontext():
                loss = loss_of(model, batch, step)
                scaler.scale(loss * (1e38 if step in (2, 8) else 1)).backward()
            at("window", step)
        scaler.unscale_(optimizer)
        at("vote", step)
        with job.update(loss):
            scaler.step(optimizer)
            at("update", step)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
            state.history.append((scaler.state_dict(), schedule.get_last_lr()))
            trace("update", step=step)
        at("tail", step)
    assert min(entry[0]["scale"] for entry in state.history) < 2.0**16
    return {"model": model, "optimizer": optimizer, "history": state.history}


@recipe
def carried_gradients(job):
    """Accumulation across steps that all ranks leave with `continue`."""
    seed_all(job.rank)
    model = wrap(Net())
    optimizer = torch.optim.Adam(model.parameters())
    job.protect(model=model, optimizer=optimizer)
    for step, batch in job.batches(sharded_loader(Noisy(48 * job.world_size))):
        with model.no_sync() if step % 3 < 2 else nullcontext():
            loss_of(model, batch, step).backward()
        at("vote", step)
        if step % 3 < 2:
            continue
        with job.update():
            optimizer.step()
            at("update", step)
            optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


class Branching(Net):
    def __init__(self, sometimes):
        super().__init__()
        self.never = nn.Linear(3, 3)
        self.sometimes = nn.Linear(3, 3) if sometimes else None

    def forward(self, inputs, step=None):
        output = super().forward(inputs, step)
        return self.sometimes(output) if self.sometimes and step % 4 == 1 else output


@recipe
def unused_parameters(job):
    """Gradients that stay zero, not None, so weight decay reaches parameters that a step did not use."""
    seed_all(job.rank)
    model = wrap(Branching(sometimes=True), find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    job.protect(model=model, optimizer=optimizer)
    for step, batch in job.batches(sharded_loader(Noisy(48 * job.world_size))):
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, batch, step).backward()
        at("vote", step)
        with job.update():
            optimizer.step()
            at("update", step)
        at("tail", step)
    return {"model": model, "optimizer": optimizer}


def wrapper_recipe(name, build):
    def train(job):
        seed_all(job.rank)
        model = build()
        optimizer = torch.optim.NAdam(model.parameters())
        job.protect(model=model.module, optimizer=optimizer)
        simple_steps(job, job.batches(sharded_loader(Noisy(48 * job.world_size))), model, optimizer)
        return {"model": model, "optimizer": optimizer}

    RECIPES[name] = train


def with_compression_hook():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = wrap(Net())
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def warmed_up(passes, **options):
    model = wrap(Net(), **options)
    for _ in range(passes):
        model(torch.randn(4, 8)).sum().backward()
    model.zero_grad()
    return model


wrapper_recipe("one_warm_up", lambda: warmed_up(1))
wrapper_recipe("long_warm_up", lambda: warmed_up(3))
wrapper_recipe("static_graph_after_one_warm_up", lambda: warmed_up(1, static_graph=True))
wrapper_recipe("static_graph_after_long_warm_up", lambda: warmed_up(3, static_graph=True))
wrapper_recipe("static_graph", lambda: wrap(Branching(sometimes=False), static_graph=True))
wrapper_recipe("communication_hook", with_compression_hook)


@recipe
def awkward_tensors(job):
    """Sparse gradients, tied and channels-last weights, and fp32 optimizer state beside fp64 parameters."""

    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(20, 16, sparse=True)
            self.conv = nn.Conv2d(4, 4, 2).to(memory_format=torch.channels_last)
            self.first = nn.Linear(4, 4).double()
            self.second = nn.Linear(4, 4).double()
            self.second.weight = self.first.weight

        def forward(self, tokens):
            return self.second(self.first(self.conv(self.table(tokens).view(-1, 4, 2, 2)).flatten(1).double()))

    seed_all(job.rank)
    model = wrap(Mixed())
    table, *dense = model.parameters()
    optimizers = torch.optim.SparseAdam([table]), torch.optim.NAdam(dense)
    own = np.random.default_rng(job.rank)
    job.protect(model=model, sparse=optimizers[0], dense=optimizers[1], own=own)
    for step in job.steps(12):
        model(torch.from_numpy(own.integers(0, 20, 6))).square().mean().backward()
        at("vote", step)
        with job.update():
            for optimizer in optimizers:
                optimizer.step()
                at("update", step)
                optimizer.zero_grad()
    return {"model": model, "optimizers": optimizers}


@recipe
def own_collectives(job):
    """Sub-groups, point-to-point messages, and gradients averaged by hand with no wrapper."""
    torch.manual_seed(0)
    model = Net()
    seed_all(job.rank)
    halves = [dist.new_group([0, 1]), dist.new_group(list(range(2, job.world_size)))]
    at("groups")
    everyone = dist.new_group(backend="gloo")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    state = job.protect(model=model, optimizer=optimizer, total=torch.zeros(()))
    for step, batch in job.batches(sharded_loader(Noisy(48 * job.world_size))):
        loss = loss_of(model, batch, step)
        shared = loss.detach().clone()
        at("top", step)
        dist.all_reduce(shared, group=halves[job.rank >= 2])
        if job.rank == 0:
            dist.recv(shared, 2 if "nccl" in dist.get_backend_config() else None)  # only gloo receives from any rank
        elif job.rank == 2:
            at("send", step)
            dist.send(shared, 0)
        (loss * shared).backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad, group=everyone)
        losses = [None] * job.world_size
        dist.all_gather_object(losses, loss.item())
        at("vote", step)
        with job.update(loss):
            optimizer.step()
            at("update", step)
            optimizer.zero_grad()
            state.total += sum(losses)
            trace("update", step=step)
        at("tail", step)
        dist.barrier()
    return {"model": model, "optimizer": optimizer, "total": state.total}


@recipe
def collective_in_update(job):
    seed_all(job.rank)
    model = wrap(Net())
    optimizer = torch.optim.Adam(model.parameters())
    state = job.protect(model=model, optimizer=optimizer, total=0.0)
    for step, batch in job.batches(sharded_loader(Noisy(48 * job.world_size))):
        loss = loss_of(model, batch, step)
        loss.backward()
        with job.update(loss):
            optimizer.step()
            at("update", step)
            dist.all_reduce(total := loss.detach())
            state.total += total.item()
            optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer, "total": state.total}


@recipe
def averaged_buffers(job):
    """A moving average over the whole state_dict: each rank's update reads its own batch-norm statistics."""
    seed_all(job.rank)
    model = wrap(Net())
    average = copy.deepcopy(model.module)
    optimizer = torch.optim.Adam(model.parameters())
    job.protect(model=model, optimizer=optimizer, average=average)
    for step, batch in job.batches(sharded_loader(Noisy(48 * job.world_size))):
        loss_of(model, batch, step).backward()
        at("vote", step)
        with job.update():
            optimizer.step()
            at("update", step)
            optimizer.zero_grad()
            for slow, fast in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
                slow.copy_(0.9 * slow + 0.1 * fast)
    return {"model": model, "average": average}


@recipe
def adversarial(job):
    """Two wrappers, one of which runs its backward pass inside the update, and a layer that no optimizer owns."""
    seed_all(job.rank)
    maker = wrap(Net())
    critic = wrap(nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1)))
    maker_optimizer = torch.optim.Adam(maker.parameters())
    critic_optimizer = torch.optim.Adam(critic.module[2].parameters())
    job.protect(maker=maker, critic=critic, maker_optimizer=maker_optimizer, critic_optimizer=critic_optimizer)
    for step in job.steps(8):
        made = maker(torch.randn(4, 8), step)
        critic_optimizer.zero_grad()
        critic(made.detach()).square().mean().backward()
        at("vote", step)
        with job.update():
            critic_optimizer.step()
            (made - critic.module[2].bias.detach()).square().mean().backward()
            at("update", step)
            maker_optimizer.step()
            maker_optimizer.zero_grad()
    return {"maker": maker, "critic": critic, "moments": maker_optimizer, "piled up": critic.module[0].weight.grad}


@recipe
def outer_epoch_loop(job):
    """A loop for each epoch, a schedule that steps between them, and a generator that loader workers inherit."""
    seed_all(job.rank)
    model = wrap(Net())
    jitter = np.random.default_rng(job.rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    state = job.protect(model=model, optimizer=optimizer, schedule=schedule, jitter=jitter, history=[])

    def collate(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return inputs + jitter.random(), labels

    loader = sharded_loader(Noisy(16 * job.world_size), collate, num_workers=1)
    for epoch in range(3):
        simple_steps(job, job.batches(loader), model, optimizer)
        schedule.step()
        state.history.append(epoch)
        at("between", epoch)
    return {"model": model, "schedule": schedule, "history": state.history}


def build_outside():
    seed_all(faults.RANK)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8), torch.amp.GradScaler("cpu"), Noisy(64)


@recipe
def built_outside(job, bare, optimizer, schedule, scaler, dataset):
    """Everything is built and seeded before the function, and so lives through a recovery."""
    offset = job.once(lambda: (trace("once"), torch.randn(8))[1])
    train, _ = random_split(dataset, [48, 16])
    model = wrap(bare)
    job.protect(model=model, optimizer=optimizer, schedule=schedule, scaler=scaler)
    for step, (inputs, labels) in job.batches(DataLoader(train, batch_size=8, shuffle=True), epochs=2):
        at("top", step)
        scaler.scale(loss_of(model, (inputs + offset, labels), step)).backward()
        scaler.unscale_(optimizer)
        at("vote", step)
        with job.update():
            scaler.step(optimizer)
            at("update", step)
            scaler.update()
            schedule.step()
            trace("update", step=step)
        at("tail", step)
        optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


@recipe
def phases(job):
    """Loops in a row, a second optimizer, random set-up between them, and early stopping."""
    seed_all(job.rank)
    model = wrap(Net())
    warm = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    job.protect(model=model, optimizer=warm)
    made_up = ((step, (torch.randn(4, 8), torch.tensor([0, 1, 2, 0]))) for step in job.steps(4))
    simple_steps(job, made_up, model, warm)
    warm.param_groups[0]["lr"] *= 0.5  # both run again, on state that has been through them
    warm.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
    at("between")
    train, _ = random_split(Noisy(32), [16, 16])
    optimizer = torch.optim.Adam(model.parameters())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    state = job.protect(optimizer=optimizer, plateau=plateau, checks=0)
    optimizer.param_groups[0]["lr"] *= 3  # runs again on restored state

    def check():
        with job.update():
            plateau.step(float(state.checks))
            state.checks += 1
            if state.checks == 2:
                job.finish()
            at("every_update", job.step)

    job.every(check, epochs=1)
    simple_steps(job, job.batches(DataLoader(train, batch_size=4, shuffle=True), epochs=100), model, optimizer)
    model.module.head.bias.data += 1
    at("end")
    return {"model": model, "optimizer": optimizer, "warm": warm, "plateau": plateau, "steps": job.step}


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for index in range(worker.id if worker else 0, 28, worker.num_workers if worker else 1):
            yield torch.full((8,), index / 10) + np.random.rand() * torch.arange(8), index % 3


class StreamWithState(IterableDataset):
    index = 0

    def __iter__(self):
        while self.index < 28:
            self.index += 1
            trace("sample", index=self.index)
            yield torch.randn(8) + self.index, self.index % 3
        self.index = 0

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


def loader_recipe(name, build):
    def train(job):
        seed_all(job.rank)
        model = wrap(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        job.protect(model=model, optimizer=optimizer)
        loader = build(job)
        simple_steps(job, job.batches(loader, epochs=2), model, optimizer)
        simple_steps(job, job.batches(loader), model, optimizer)
        return {"model": model}

    RECIPES[name] = train


def forever(loader):
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


@recipe
def own_iterators(job):
    """The steps advance loaders by themselves, and validate with persistent workers."""
    seed_all(job.rank)
    model = wrap(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    job.protect(model=model, optimizer=optimizer)
    loader = DataLoader(Noisy(20), 4, shuffle=True)
    held_out = DataLoader(Noisy(8), 4, num_workers=1, persistent_workers=True)
    renewed = iter(loader)
    cycled = itertools.cycle(DataLoader(Noisy(12), 4, shuffle=True))
    endless = forever(sharded_loader(Noisy(16 * job.world_size)))
    for step in job.steps(18):
        at("top", step)
        try:
            batches = [next(renewed)]
        except StopIteration:
            renewed = iter(loader)
            batches = [next(renewed)]
        batches += [next(cycled), next(endless), *(held_out if step % 4 == 1 else ())]
        loss = loss_of(model, [torch.cat(part) for part in zip(*batches, strict=True)], step)
        loss.backward()
        at("vote", step)
        with job.update(loss):
            optimizer.step()
            at("update", step)
            optimizer.zero_grad()
    return {"model": model}


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size=4, **options)


loader_recipe("workers", lambda job: sharded_loader(Noisy(28 * job.world_size), num_workers=2))
loader_recipe(
    "persistent_workers", lambda _: DataLoader(Noisy(28), 4, shuffle=True, num_workers=2, persistent_workers=True)
)
loader_recipe("replayed_stream", lambda _: DataLoader(Stream(), batch_size=4, num_workers=2))
loader_recipe("stream_with_state", lambda _: DataLoader(StreamWithState(), batch_size=4))
loader_recipe("stateful_loader", lambda _: stateful(StreamWithState()))
loader_recipe("stateful_workers", lambda _: stateful(Noisy(28), shuffle=True, num_workers=2))
loader_recipe("list_of_batches", lambda _: [(torch.randn(4, 8), torch.arange(4) % 3) for _ in range(7)])


def named(name):
    if name in RECIPES:
        return RECIPES[name]
    if name.startswith("nccl_"):
        return getattr(importlib.import_module("nccl_recipes"), name)
    from layouts import LAYOUTS  # slow to load

    return LAYOUTS[name]


def arguments(name):
    return build_outside() if name == "built_outside" else ()
