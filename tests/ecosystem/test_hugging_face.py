"""Hugging Face's Trainer, unchanged: `make test-ecosystem`."""

import pytest
from launching import JOBS, results_in

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(1200)]


def test_the_trainer_resumes_after_a_restart(start):
    run = start("--nproc-per-node=2", "--max-restarts=1", JOBS / "hf_trainer.py", "out", 5).wait(1000).assert_finished()
    assert (run.blamed(), run.started(), run.warnings()[1:]) == ([("exit", 1)], [0, 1, 0, 1], [])
    steps = [(entry["attempt"], entry["step"]) for entry in run.traced("step") if entry["rank"] == 1]
    assert steps == [(0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (1, 4), (1, 5), (1, 6)]
    losses = run.traced("losses")[0]["losses"]
    assert len(losses) == 6 and losses[-1] < losses[0]
    first, second = results_in(run.folder, "trainer")
    assert first == second
    assert "\r" not in run.console
