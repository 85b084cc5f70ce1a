"""Torch and JAX jobs that leave most of their state unnamed. tests/worker/discovery has what needs no framework."""

import pytest
from launching import JOBS, results_in, torchrun

import rankguard

FAULTS = [("exit", 1, "top", 2), ("user", 0, "before", 7), ("exit", 0, "block", 11), ("exit", 1, "tail", 17)]
LARGE = {"TEST_WIDTH": "600"}  # a copy of its weights is large enough to become a shared item


@pytest.mark.parametrize(
    "variables",
    [{}, pytest.param(LARGE | {"TEST_NAMES_NOTHING": "1"}, marks=[pytest.mark.long, pytest.mark.ci])],
    ids=["small", "large and nothing named"],
)
def test_torch(launch, tmp_path, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    job = JOBS / "unnamed_torch.py"
    (tmp_path / "plain").mkdir()
    torchrun(tmp_path / "plain", 2, job)
    expected = results_in(tmp_path / "plain", "unnamed")
    flags = ["--worker_num=2", "--max_restarts=9", f"--checkpoint_dir={tmp_path}/saved", "--checkpoint_every=13"]
    run = launch(*flags, job, faults=FAULTS).assert_finished()
    resumed = launch("--worker_num=2", f"--resume_from={tmp_path}/saved/step_00000013", job).assert_finished()

    assert len(expected) == 2
    assert results_in(run.folder, "unnamed") == expected
    assert [event["exact"] for event in run.events("recovered")] == [True] * len(FAULTS)
    assert run.started() == [0, 1, 1, 0, 1]
    assert results_in(resumed.folder, "unnamed") == expected
    assert ("found/shadow" in rankguard.load(tmp_path / "saved")) == bool(variables)


@pytest.mark.jax
@pytest.mark.parametrize("variables", [pytest.param({}, marks=pytest.mark.ci), LARGE], ids=["small", "large"])
def test_jax(launch, tmp_path, variables):
    job = JOBS / "unnamed_jax.py"
    faults = [("exit", 1, "top", 3), ("user", 0, "before", 7), ("exit", 0, "block", 11)]
    flags = [f"--checkpoint_dir={tmp_path}/saved", "--checkpoint_every=9"]
    expected = results_in(launch("--worker_num=2", *flags, job, **variables).assert_finished().folder, "unnamed")
    run = launch("--worker_num=2", job, faults=faults, **variables).assert_finished()
    resumed = launch("--worker_num=2", f"--resume_from={tmp_path}/saved/step_00000009", job, **variables)

    assert len(expected) == 2
    assert results_in(run.folder, "unnamed") == expected
    assert results_in(resumed.assert_finished().folder, "unnamed") == expected
    assert ("found/params" in rankguard.load(tmp_path / "saved")) == bool(variables)
