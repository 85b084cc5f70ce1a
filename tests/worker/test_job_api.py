"""The API under plain python, in this process: one rank and no supervisor."""

import math

import pytest
import torch
import torch.distributed as dist

import rankguard
from rankguard import ResultError, UsageError


@pytest.fixture(autouse=True)
def no_group_left(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def run(function):
    return rankguard.resilient(backend="gloo")(function)()


def test_arguments_and_result_pass_through():
    @rankguard.resilient(backend="gloo")
    def train(job, first, second):
        return job.rank, job.local_rank, job.world_size, job.generation, job.device.type, first, second

    assert train(1, second=2) == (0, 0, 1, 0, "cpu", 1, 2)


def test_counts():
    def train(job):
        seen = []
        job.every(lambda: seen.append(f"steps {job.step}"), steps=2)
        job.every(lambda: seen.append(f"epochs {job.epoch}"), epochs=1)
        for step in job.steps(3):
            if step == 1:
                continue
            with job.update():
                pass
            seen.append((step, job.step))
        for step, window in job.batches("abc", epochs=9, per_step=2):
            with job.update():
                if step == 5:
                    job.finish()
            seen.append((step, job.epoch, window))
        return seen, job.step

    assert run(train) == (
        [(0, 0), "steps 2", (2, 2), (3, 0, ["a", "b"]), "steps 4", (4, 0, ["c"]), "epochs 1",
         (5, 1, ["a", "b"]), "steps 6"],
        6,
    )  # fmt: skip


def test_after_a_break_the_step_is_the_number_done():
    def train(job):
        for _ in job.steps(5):
            with job.update():
                pass
            break
        return job.step

    assert run(train) == 1


def test_once_tells_functions_apart_and_calls_each_once():
    calls = []

    def logger():
        calls.append("logger")

    def train(job):
        sets = [job.once(lambda name=name: calls.append(name) or name) for name in ("train", "test")]
        job.once(logger), job.once(logger)
        for _ in job.steps(3):
            job.once(lambda: calls.append("in the loop"))
        return sets

    assert run(train) == ["train", "test"]
    assert calls == ["train", "test", "logger", "in the loop"]


@pytest.mark.parametrize("bad", [math.nan, torch.tensor([1.0, math.inf]), {"loss": [torch.tensor(math.nan)]}])
def test_a_value_that_is_not_finite_stops_the_step_before_its_update(bad):
    def train(job):
        for _ in job.steps(1):
            with job.update(1.0, None, bad):
                pytest.fail("the block ran")

    with pytest.raises(ResultError, match="argument 3"):
        run(train)


def in_a_step(action):
    def train(job):
        for _ in job.steps(1):
            action(job)

    return train


def update(job, *values):
    with job.update(*values):
        pass


def swallow(job):
    try:
        with job.update():
            raise KeyError
    except KeyError:
        pass


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda job: job.protect(lock=object()), "cannot protect 'lock': it is an object of type object"),
        (
            lambda job: job.protect(nets=[torch.nn.ReLU()]),
            r"cannot protect 'nets': nets\[0\] is an object of type ReLU",
        ),
        (
            lambda job: job.protect(net=torch.nn.Linear(1, 1, device="meta")),
            r"net.state_dict\(\)\['weight'\] is a tensor",
        ),
        (lambda job: setattr(job.protect(a=1), "b", 2), "pass b=... to job.protect"),
        (lambda job: setattr(job.protect(net=torch.nn.ReLU()), "net", torch.nn.ReLU()), "cannot replace"),
        (lambda job: job.steps(1e3), "whole number"),
        (lambda job: job.batches(5), "something to iterate"),
        (lambda job: job.batches([], per_step=0), "per_step"),
        (lambda job: job.batches(iter([1]), epochs=2), "one uses it up"),
        (lambda job: job.every(print), "either steps= or epochs="),
        (lambda job: job.every(print, steps=1, timeout="long"), "timeout"),
        (lambda job: job.once(3), "takes a function"),
        (update, "belongs in a loop"),
        (in_a_step(lambda job: (update(job), update(job))), "twice in one step"),
        (in_a_step(lambda job: update(job, "loss")), "not a str"),
        (in_a_step(lambda job: job.finish()), "belongs inside"),
        (in_a_step(lambda job: job.protect(a=1)), "belongs before the loop"),
        (in_a_step(lambda job: list(job.steps(1))), "cannot be nested"),
        (in_a_step(swallow), "half-written"),
    ],
)
def test_misuse_is_refused_by_name(train, message):
    with pytest.raises(UsageError, match=message):
        run(train)


def test_state_whose_holders_cannot_be_told_is_refused():
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    def train(job):
        model = torch.nn.Linear(2, 2)
        items = {
            "PostLocalSGD": PostLocalSGDOptimizer(torch.optim.SGD(model.parameters()), PeriodicModelAverager(2)),
            "must include 0 and be below 1": rankguard.per_group(model, [0, 1]),
            "without this rank's process group": rankguard.per_group(model, "stage"),
        }
        for words, item in items.items():
            with pytest.raises(UsageError, match=f"cannot protect 'item'.*{words}"):
                job.protect(item=item)

    run(train)


@pytest.mark.parametrize("options", [{"framework": "tensorflow"}, {"callbacks": [rankguard.Callback]}])
def test_bad_options(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        rankguard.resilient(**options)(print)()


def test_work_at_chosen_steps():
    def train(job):
        seen = []
        job.every(lambda: seen.append(job.step), when=lambda done: done in (0, 2, 3))
        return [*job.steps(2), *job.steps(2)], seen

    assert run(train) == ([0, 1, 2, 3], [0, 2, 3])


def test_values_pass_between_ranks():
    def train(job):
        with pytest.raises(UsageError, match="it\\['f'\\] is an object of type"):
            job.gather({"f": print})
        with pytest.raises(ZeroDivisionError):
            job.broadcast(lambda: 1 / 0)
        return job.gather(("é", 1)), job.broadcast(lambda: torch.ones(3)).tolist()

    assert run(train) == ([("é", 1)], [1, 1, 1])
