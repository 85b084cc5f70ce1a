"""Scripts in which one rank leaves its loop before the others."""

import pytest
from launching import JOBS

SCRIPT = """
import sys, time
sys.path.append({jobs!r})
import torch, torch.distributed as dist, rankguard
import faults

@rankguard.resilient
def train(job):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(20, 20))
    optimizer = torch.optim.SGD(model.parameters())
    job.protect(model=model, optimizer=optimizer)
    try:
        for step in job.steps(9):
            faults.at("step", step)
            {early}
            model(torch.ones(20)).sum().backward()
            with job.update():
                optimizer.step()
                optimizer.zero_grad()
            {late}
    finally:
        {after}

train()
"""
LEAVE = "if (job.rank, step) == (1, 4): break"


@pytest.fixture
def run_loop(launch, script):
    def run(early="", late="", after="pass", flags=(), **settings):
        source = SCRIPT.format(jobs=str(JOBS), early=early, late=late, after=after)
        return launch("--worker_num=2", "--hang_timeout=3", *flags, script(source), **settings)

    return run


@pytest.mark.parametrize(
    "lines",
    [
        {"late": LEAVE, "after": "dist.barrier()"},
        pytest.param({"late": LEAVE}, marks=pytest.mark.long),
        pytest.param({"late": LEAVE, "flags": ["--snapshot_every=1"]}, marks=pytest.mark.long),
        pytest.param(
            {"late": LEAVE, "after": "dist.barrier()", "flags": ["--snapshot_every=1"]}, marks=pytest.mark.long
        ),
        pytest.param({"early": LEAVE}, marks=pytest.mark.long),
        pytest.param({"early": LEAVE, "after": "dist.barrier()"}, marks=pytest.mark.long),
        pytest.param({"late": LEAVE, "after": "dist.all_reduce(torch.ones(1))"}, marks=pytest.mark.long),
        pytest.param({"late": LEAVE + "\n            dist.barrier()"}, marks=pytest.mark.long),
    ],
)
def test_a_rank_that_leaves_alone_is_named(run_loop, lines):
    run = run_loop(**lines)
    assert (run.code, run.recoveries()) == (1, [])
    assert run.verdict_line("culprit").startswith("rank 1")
    assert run.verdict_line("cause").startswith("rank 1 left its loop with break or return, and rank 0 went on")


@pytest.mark.long
@pytest.mark.parametrize("place", ["early", "late"])
def test_a_rank_may_be_slow_to_follow(run_loop, place):
    run = run_loop(**{place: "if step == 4: time.sleep(0 if job.rank else 5); break"}).assert_finished()
    assert run.blamed() == []


@pytest.mark.long
def test_an_exception_that_ends_in_a_barrier_is_recovered_from(run_loop):
    run = run_loop(after="dist.barrier()", faults=[("user", 1, "step", 4)]).assert_finished()
    assert run.blamed() == [("hang", 1)]
    assert run.recoveries() == [("replica", 4)]
