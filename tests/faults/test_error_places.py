"""Errors whose text is not known, from real calls of torch. Each is classified alive, and as a process prints it."""

import traceback

import pytest
import torch
import torch.distributed as dist
from torch import ones

from rankguard.faults.classify import from_exception
from rankguard.faults.exits import from_exit, from_record
from rankguard.worker.frameworks.torch import private

UNHEARD_OF = "the carrier pigeon did not arrive"


@pytest.fixture(autouse=True)
def world(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def kinds_of(call):
    with pytest.raises(Exception) as caught:
        call()
    text = "".join(traceback.format_exception(caught.value))
    printed = [f"[rank1]: {line}" for line in text.splitlines() if line]
    recorded = from_record("".join(traceback.format_exception_only(caught.value)), text)
    return {from_exception(caught.value).kind, from_exit(1, printed).kind, recorded.kind}


def fail_collectives(error):
    def fail(call):
        raise error

    return private.intercepting_collectives(private.COLLECTIVES, fail)


class NewError(Exception):
    pass


@pytest.mark.parametrize(
    "error", [RuntimeError(UNHEARD_OF), OSError(5, UNHEARD_OF), NewError(), RuntimeError("lost half of a tensor")]
)
def test_an_unknown_error_from_inside_a_collective_is_one_of_communication(error):
    with fail_collectives(error):
        assert kinds_of(lambda: dist.all_reduce(ones(1))) == {"communication"}


def test_so_is_one_that_the_script_has_wrapped():
    def wrap():
        try:
            dist.barrier()
        except RuntimeError as error:
            raise ValueError("the step has failed") from error

    with fail_collectives(RuntimeError(UNHEARD_OF)):
        assert kinds_of(wrap) == {"communication"}


def test_so_is_one_from_wrapping_a_model_and_one_from_a_wait():
    with fail_collectives(RuntimeError(UNHEARD_OF)):
        assert kinds_of(lambda: torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))) == {"communication"}
    future = torch.futures.Future()
    future.set_exception(RuntimeError(UNHEARD_OF))
    assert kinds_of(lambda: future.wait()) == {"communication"}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: dist.all_gather([ones(3)], ones(2)),
        lambda: dist.all_gather([ones(2).int()], ones(2)),
        lambda: dist.all_gather([ones(2), ones(2)], ones(2)),
        lambda: dist.all_gather_into_tensor(ones(2).int(), ones(2)),
        lambda: dist.all_reduce(ones(2).to(torch.int16)),
        lambda: dist.all_reduce(ones(2), op=dist.ReduceOp.BAND),
        lambda: dist.all_reduce(ones(2).to(torch.int16), async_op=True).wait(),
        lambda: dist.all_reduce(3),
        lambda: dist.broadcast(ones(2), 5),
        lambda: dist.all_to_all_single(ones(4), ones(4), [1], [1]),
        lambda: dist.all_gather_object([None], lambda: None),
        lambda: dist.new_group([0], backend="mpi"),
        lambda: ones(2) @ ones(3),
        lambda: ones(2).backward(),
    ],
)
def test_a_mistake_stays_the_scripts(mistake):
    assert kinds_of(mistake) == {"user"}


def test_a_private_name_that_torch_lacks_is_not_the_scripts_mistake(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    assert kinds_of(lambda: private.has_tensors(ones(1).untyped_storage())) == {"version"}


@pytest.mark.parametrize(("version", "kind"), [("2.13.0", "user"), ("2.99.0", "version")])
def test_a_call_that_no_longer_fits_is_put_down_to_torch_if_that_is_untested(monkeypatch, version, kind):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch._C, "_storage_Use_Count", lambda storage, new_argument: 0)
    assert kinds_of(lambda: private.has_tensors(ones(1).untyped_storage())) == {kind}
