"""Where rankguard cannot see the steps, or restore what they did, nothing claims that little was lost."""

import json

import pytest
from launching import wait_for

PRELUDE = """
    import os, signal, time
    from pathlib import Path
    import rankguard

    def work(step):
        if step == 45 and os.environ["RANK"] == "1" and not Path("injected").exists():
            Path("injected").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def fit():
        for step in range(60):
            work(step)
        while not Path("go").exists():
            time.sleep(0.01)
"""
NO_LOOP = """
    @rankguard.resilient(framework="numpy")
    def train(job):
        {}
        fit()

    train()
"""
NO_PROTECT = """
    @rankguard.resilient(framework="numpy")
    def train(job):
        for step in job.steps(60):
            work(step)
        fit()

    train()
"""


def output_of(run, *words):
    return run.command(*words).communicate()[0]


def assert_claims_nothing(run):
    picture = json.loads(output_of(run, "status", "logs", "--json"))
    assert (picture["steps_lost"], picture["goodput"], picture["incidents"][0]["steps_lost"]) == (None, None, None)
    return picture


@pytest.mark.parametrize(
    ("source", "step", "said"),
    [
        (NO_LOOP.format(""), None, "STARTS OVER"),
        pytest.param(NO_LOOP.format("job.protect(count=0)"), None, "STARTS OVER", marks=pytest.mark.long),
        (NO_PROTECT, 45, "NO MODEL OR OPTIMIZER IS RESTORED"),
    ],
    ids=["neither", "no loop", "no protect"],
)
def test_a_resilient_function(start, script, source, step, said):
    run = start("--worker_num=2", script(PRELUDE + source))
    (recovery,) = wait_for(lambda: run.events("recovered"))  # while the function is still at work
    assert (recovery["step"], recovery["steps_lost"], run.events("fault")[0]["step"]) == (step, None, step)
    assert assert_claims_nothing(run)["state"] == ("training" if step else "running")
    (run.folder / "go").touch()
    run.wait().assert_finished()
    assert run.blamed() == [("exit", 1)] and said in run.console
    assert not any(claim in run.console for claim in ("had not begun", "steps lost", "goodput", "step 0"))
    assert run.events("job_ended")[0]["goodput"] is None
    assert assert_claims_nothing(run)["step"] == (step and 60)
    assert "lost steps not known" in output_of(run, "status", "logs")
    page = (run.folder / output_of(run, "report", "logs").strip()).read_text()
    assert "loss not known" in page and 'data-use="uncertain"' in page


def test_a_script_without_the_api_that_is_restarted(start, script):
    run = start("--worker_num=2", "--max_restarts=1", script(PRELUDE + "    fit()"))
    wait_for(lambda: len(run.started()) == 4)
    assert assert_claims_nothing(run)["incidents"][0]["step"] is None
    (run.folder / "go").touch()
    run.wait().assert_finished()
    assert assert_claims_nothing(run)["incidents"][0]["step"] is None
    assert "loss not known" in (run.folder / output_of(run, "report", "logs").strip()).read_text()
