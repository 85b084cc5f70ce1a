"""Recipes whose faults go another way over NCCL than over gloo. They run over both."""

import torch
import torch.distributed as dist
from faults import at, trace
from recipes import Net, Noisy, loss_of, seed_all, sharded_loader, wrap


def _train(job, before_backward=lambda loss, step: None, in_update=lambda state, step: None, in_tail=lambda step: None):
    seed_all(job.rank)
    model = wrap(Net())
    optimizer = torch.optim.Adam(model.parameters())
    state = job.protect(model=model, optimizer=optimizer, total=torch.zeros(4))
    for step, batch in job.batches(sharded_loader(Noisy(32 * job.world_size))):
        at("top", step)
        loss = loss_of(model, batch, step)
        before_backward(loss, step)
        loss.backward()
        at("vote", step)
        with job.update(loss):
            optimizer.step()
            optimizer.zero_grad()
            at("update", step)
            in_update(state, step)
            trace("update", step=step)
        in_tail(step)
    return {"model": model, "optimizer": optimizer, "total": state.total}


def nccl_two_groups(job):
    """A collective of a sub-group is queued behind one of the world's, and the gradients' behind that."""
    half, _ = dist.new_subgroups(2)

    def communicate(loss, step):
        at("collectives", step)
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1), group=half)

    return _train(job, communicate)


def nccl_reading(job):
    """The ranks wait for each other in a line of the script, where they read a result."""

    def read_mean(loss, step):
        mean = loss.detach().clone()
        at("collectives", step)
        dist.all_reduce(mean)
        trace("mean", is_garbage=not float(mean) < 100)

    return _train(job, read_mean)


def nccl_tail(job):
    """The tail communicates, and changes no state. One of its calls returns at once, and the other blocks."""

    def communicate(step):
        if step % 2:
            dist.all_reduce(torch.ones(1))
        else:
            dist.barrier()
            trace("past the barrier", step=step)

    return _train(job, in_tail=communicate)


def nccl_reading_in_tail(job):
    """As under a mesh, no collective is on the world group. The ranks wait for each other where the tail logs."""
    group = dist.new_group()
    for step in job.steps(8):
        with job.update():
            mean = torch.ones(1)
        at("collectives", step)
        dist.all_reduce(mean, group=group)
        trace("mean", value=float(mean))
    return {}


def _ring(job, exchange):
    def add_neighbours(state, step):
        received = torch.zeros(4)
        exchange(
            torch.full([4], float(step)), (job.rank + 1) % job.world_size, received, (job.rank - 1) % job.world_size
        )
        state.total += received

    return _train(job, in_update=add_neighbours)


def nccl_ring(job):
    """The update sends and receives, and runs no collective."""

    def exchange(sent, to, received, source):
        calls = [lambda: dist.send(sent, to), lambda: dist.recv(received, source)]
        for call in reversed(calls) if job.rank % 2 else calls:
            call()

    return _ring(job, exchange)


def nccl_ring_in_batches(job):
    def exchange(sent, to, received, source):
        at("batch", job.step)
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, sent, to), dist.P2POp(dist.irecv, received, source)]
        ):
            work.wait()

    return _ring(job, exchange)


def nccl_late_wait(job):
    """The update waits for a sum that most ranks have begun before the vote. It is rank 0 that holds it up."""
    group = dist.new_group()
    dist.all_reduce(torch.ones(1), group=group)  # its first call waits for all ranks
    begun = []

    def begin(step):
        summed = torch.full([4], float(step + job.rank))
        begun.append((summed, dist.all_reduce(summed, group=group, async_op=True)))

    def add_sum(state, step):
        if job.rank == 0:
            begin(step)
        summed, work = begun.pop()
        work.wait()
        state.total += summed

    job.ignore("begun")
    return _train(job, lambda loss, step: job.rank and begin(step), add_sum)


def nccl_graph(job):
    """The update's only collective is in a CUDA graph, where there are such."""
    summed = torch.zeros(4)
    graph = torch.cuda.CUDAGraph() if "nccl" in dist.get_backend_config() else None
    if graph:
        graph.capture_begin()
        dist.all_reduce(summed)
        graph.capture_end()

    def add_sum(state, step):
        summed.fill_(step + job.rank)
        graph.replay() if graph else dist.all_reduce(summed)
        state.total += summed

    return _train(job, in_update=add_sum)


def nccl_graph_addresses(job):
    """A graph writes to the gradients and moments that it has captured, whatever the script's names stand for later."""
    seed_all(job.rank)
    model = wrap(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    batches = sharded_loader(Noisy(32 * job.world_size))
    loss_of(model, next(iter(batches))).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    if "nccl" in dist.get_backend_config():
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        graph.capture_end()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    captured = [(parameter.grad, optimizer.state[parameter]["momentum_buffer"]) for parameter in trained]
    job.protect(model=model, optimizer=optimizer)
    job.ignore("captured")
    for step, batch in job.batches(batches):
        loss_of(model, batch, step).backward()
        at("vote", step)
        with job.update(), torch.no_grad():
            for parameter, (gradient, moment) in zip(trained, captured, strict=True):
                parameter -= 0.1 * moment.mul_(0.9).add_(gradient)
                gradient.zero_()
    return {"model": model, "optimizer": optimizer}
