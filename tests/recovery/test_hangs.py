"""Hangs, what is no hang, and stragglers."""

import signal

import psutil
import pytest
from launching import on_torch_and_jax, results_in, wait_for

long = pytest.mark.long
PACED = """
    import os, time, torch, rankguard

    @rankguard.resilient
    def train(job):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        job.protect(model=model)
        for step in job.steps(10**9):
            time.sleep(0.08 if job.rank == 2 else 0.02)
            if (job.rank, step % 10) == (0, 0):
                with job.phase("upload", timeout=600):
                    time.sleep(0.3)
            model(torch.ones(2)).sum().backward()
            torch.distributed.all_reduce(done := torch.tensor(int(os.path.exists("go"))))
            with job.update():
                model.zero_grad()
                done and job.finish()

    train()
"""


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (("freeze", 2, "forward", 12), "it is stopped by a signal in at (faults.py"),
        pytest.param(("sleep", 0, "every", 16), "it is in at (faults.py", marks=long),
        pytest.param(("hold_gil", 1, "update", 12), "holds the GIL", marks=long),
        pytest.param(("sleep", 3, "load", 12), "loading a batch", marks=long),
        pytest.param(("sleep", 1, "backward", 12), "it is in at (faults.py", marks=long),
        pytest.param(("skip", 2, "skip_collective", 16), "has not joined the collective", marks=long),
    ],
    ids=lambda value: value[0] + " at " + value[2] if isinstance(value, tuple) else "",
)
def test_the_rank_that_the_others_wait_for_is_named_and_replaced(train, fault, said):
    run = train("standard", fault, flags=["--hang_timeout=3"])
    rank = fault[1]
    assert (run.blamed(), run.started()) == ([("hang", rank)], [0, 1, 2, 3, rank])
    assert said in run.events("fault")[0]["message"]
    assert "in standard" in run.log(rank)


@long
@on_torch_and_jax
def test_set_up_and_each_first_step_have_their_own_limits(train):
    slow = [
        ("delay", 1, "setup", None),
        ("delay", 2, "forward", 0),
        ("exit", 0, "top", 9),
        ("delay", 0, "forward", 9),
    ]
    run = train("standard", *slow, flags=["--hang_timeout=2"], TEST_DELAY="4")
    assert run.blamed() == [("exit", 0)]


@long
@pytest.mark.parametrize(
    ("flag", "point", "step"), [("--setup_timeout", "protected", None), ("--first_step_timeout", "forward", 0)]
)
def test_those_limits_end_too(train, flag, point, step):
    run = train("standard", ("sleep", 1, point, step), flags=[f"{flag}=5"])
    assert run.blamed() == [("hang", 1)] and flag in run.events("fault")[0]["message"]


@long
def test_a_declared_phase_is_no_hang(launch, script):
    path = script("""
        import time, rankguard

        @rankguard.resilient
        def train(job):
            for step in job.steps(9):
                if (step, job.rank) == (5, 0):
                    with job.phase("evaluation", timeout=600):
                        time.sleep(4)
                with job.update():
                    pass

        train()
    """)
    assert launch("--worker_num=2", "--hang_timeout=1", path).assert_finished().blamed() == []


@long
def test_a_suspended_job_has_not_hung(begin, reference):
    run = begin("--hang_timeout=3", faults=[("hold", 1, "top", 12)])
    wait_for((run.folder / "injected_0").exists)
    family = run.descendants()
    for process in family:
        process.send_signal(signal.SIGSTOP)
    assert psutil.wait_procs(family, timeout=5)[0] == []  # the suspension itself, longer than the limit
    for process in family:
        process.send_signal(signal.SIGCONT)
    (run.folder / "go").touch()
    assert (run.wait().assert_finished().blamed(), results_in(run.folder, "standard")) == ([], reference("standard"))


@long
def test_a_straggler_is_reported_with_by_how_much(start, script):
    run = start("--worker_num=3", script(PACED))
    wait_for(lambda: run.events("straggler"))
    (run.folder / "go").touch()
    (found,) = run.wait().assert_finished().events("straggler")
    assert (found["rank"], run.blamed()) == (2, [])
    assert found["slowdown"] > 1.2 and found["own_seconds"] > found["usual_seconds"]
