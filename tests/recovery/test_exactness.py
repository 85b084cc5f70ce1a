"""A job tells of what it has found, and of recoveries that are not exact."""

import pytest

# It calls the monitor as the search for state does. Its argument is the number of steps.
SCRIPT = """
    import sys
    import numpy as np
    import rankguard

    class Note(rankguard.Callback):
        def on_resume(self, *_):
            if self.job.generation == 2 and self.job.rank == 1:
                self.job._attempt.runtime.monitor.note_inexact("late", "it does not load")

    @rankguard.resilient(framework="numpy", callbacks=[note := Note()])
    def train(job):
        note.job = job
        state = job.protect(weights=np.ones(64))
        for step in job.steps(int(sys.argv[1])):
            job._attempt.runtime.monitor.inform("found state: tokens")
            if (step, job.rank) == (4, 1):
                job._attempt.runtime.monitor.note_inexact("stream", "it is a generator")
            with job.update():
                state.weights += 1

    train()
"""


def test_names_reach_the_events_and_the_console(launch, script):
    run = launch("--worker_num=2", "--inject=exit:0:2", "--inject=exit:1:6", script(SCRIPT), 9).assert_finished()
    assert run.blamed() == [("exit", 0), ("exit", 1)]
    recoveries = [(event["exact"], event.get("inexact")) for event in run.events("recovered")]
    assert recoveries == [(True, None), (False, ["late", "stream"])]
    assert "0 steps lost, but NOT EXACT: 'late', 'stream' did not come back" in run.console
    assert run.verdict.endswith("; NOT EXACT: 'late', 'stream' did not come back")
    assert [event["message"] for event in run.events("info")] == ["found state: tokens"]
    assert run.console.count("rankguard: found state: tokens") == 1


@pytest.mark.long
def test_a_checkpoint_passes_its_names_on_to_the_next_launch_only(launch, script, tmp_path):
    words = ["--worker_num=2", f"--checkpoint_dir={tmp_path / 'saved'}", script(SCRIPT)]
    first, second, third = (launch(*words, steps).assert_finished() for steps in (6, 8, 10))
    assert "NOT EXACT" not in first.console + third.console
    assert [event["step"] for event in third.events("resumed")] == [8]
    assert [(event["step"], event["inexact"]) for event in second.events("resumed_inexact")] == [(6, ["stream"])]
    assert "the resumption at step 6 is NOT EXACT: 'stream' did not come back" in second.console
