"""--inject is refused as soon as it is known that it cannot occur, and not before."""

import pytest

OWN_GROUP = """
    import threading
    import torch.distributed as dist
    dist.init_process_group("gloo")
    threading.Event().wait()
"""
LOOP = """
    import rankguard

    @rankguard.resilient(framework="numpy")
    def train(job):
        job.protect(count=0)
        for _ in job.steps(5):
            pass

    train()
"""


def test_a_plain_script_does_not_start(launch, script):
    run = launch("--worker_num=2", "--inject=exit:1:3", script(OWN_GROUP))
    assert (run.code, (run.folder / "logs").exists()) == (2, False)
    assert "script.py does not use rankguard's API" in run.console


def test_a_task_that_cannot_be_read_is_ended_once_it_has_its_own_group(launch, script):
    run = launch("--worker_num=2", "--inject=exit:1:3", script(f"python {script(OWN_GROUP)}", "run.sh"))
    assert (run.code, run.blamed()) == (2, [])
    assert "--inject works only" in run.verdict and "a process group of its own" in run.verdict


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("exec('pass')", "has ended without calling a resilient function"),
        (LOOP.replace("job.steps(5)", "job.steps(5) if job.rank < 0 else ()"), "has returned with no such loop"),
    ],
)
def test_a_task_that_ends_with_no_loop_does_not_succeed(launch, script, source, why):
    run = launch("--inject=exit:0:3", script(source))
    assert run.code == 2
    assert why in run.verdict and "no such step ran" not in run.console


def test_the_api_may_be_in_a_module_whose_name_is_worked_out(launch, script):
    script(LOOP, "ab.py")
    run = launch("--worker_num=2", "--inject=exit:1:3", script("__import__('a' + 'b')")).assert_finished()
    assert run.blamed() == [("exit", 1)]


def test_it_occurs_at_the_top_of_a_step_that_is_skipped(launch, script):
    run = launch("--worker_num=2", "--inject=exit:1:3", "--skip_steps=2:4", script(LOOP)).assert_finished()
    assert (run.blamed(), run.events("fault")[0]["step"]) == ([("exit", 1)], 3)
