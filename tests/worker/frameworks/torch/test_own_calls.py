"""A script's own init_process_group() and destroy_process_group(), under plain python in this process."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group, init_process_group

import rankguard
from rankguard import UsageError
from rankguard.worker.comm import gloo_threads
from rankguard.worker.frameworks.torch import private


@pytest.fixture(autouse=True)
def no_group_left(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if dist.is_initialized():
        destroy_process_group()


def run(function):
    return rankguard.resilient(backend="gloo")(function)()


@pytest.mark.parametrize("arguments", [{}, {"backend": "GLOO", "rank": 0}, {"device_id": torch.device("cpu")}])
def test_a_group_that_was_destroyed_can_be_formed_again(arguments):
    def train(job):
        states = []
        for _ in range(2):
            init_process_group(**arguments)
            dist.barrier()
            states.append(dist.is_initialized())
            destroy_process_group()
            states.append(dist.is_initialized())
        return states

    assert run(train) == [True, False, True, False]
    assert private.all_groups() == []


@pytest.mark.parametrize(("name", "value"), [("backend", "nccl"), ("rank", 1), ("world_size", 2)])
def test_an_argument_that_contradicts_the_job_is_refused(name, value):
    with pytest.raises(UsageError, match=f"got {name}={value!r}, but"):
        run(lambda job: init_process_group(**{name: value}))


def test_sub_groups_are_destroyed_late_but_do_not_pile_up():
    def train(job):
        for _ in range(30):
            destroy_process_group(dist.new_group([0]))
        return len(private.all_groups())

    assert 1 < run(train) < 30
    assert private.all_groups() == [dist.group.WORLD]


def test_after_the_function_they_are_torchs_own_again():
    before = inspect.signature(init_process_group)
    assert run(lambda job: inspect.signature(init_process_group)) == before
    with pytest.raises(ValueError, match="twice"):
        init_process_group("gloo")


def test_the_flight_recorder_tells_barriers_from_other_collectives():
    init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier()
    dist.all_reduce(torch.ones(1))
    assert private.recorded_collectives()[-2:] == ["gloo:barrier", "gloo:all_reduce"]


def test_the_wait_for_gloos_threads_outlasts_their_work():
    init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    gathered = [torch.empty(1 << 24)]
    work = dist.all_gather(gathered, torch.ones(1 << 24), async_op=True)
    gloo_threads.wait_until_idle()
    assert work.is_completed()
