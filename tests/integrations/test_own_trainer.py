"""`rankguard.run_trainer` and `TrainerLoop`, with a trainer that needs no library."""

import pytest
from launching import JOBS, results_in, torchrun

SCRIPT = JOBS / "own_trainer.py"


@pytest.fixture
def train(launch, tmp_path):
    def run_script(*faults, flags=(), words=()):
        run = launch("--worker_num=2", *flags, SCRIPT, *words, faults=faults).assert_finished()
        torchrun(tmp_path, 2, SCRIPT, *words)
        assert len(results_in(tmp_path, "own")) == 2
        assert results_in(run.folder, "own") == results_in(tmp_path, "own"), run.console
        return run

    return run_script


def test_a_fault_in_each_stage(train):
    run = train(("exit", 1, "forward", 2), ("exit", 0, "validation", 4), ("exit", 1, "update", 7))
    assert run.started() == [0, 1, 1, 0, 1]
    assert [event["steps_lost"] for event in run.events("recovered")] == [0, 0, 0]
    seen = [(entry["remembered"], entry["resumes"]) for entry in run.traced("set up")]
    assert seen == [(False, False)] * 2 + [(False, True)] * 3


@pytest.mark.long
def test_ranks_that_go_back_to_a_checkpoint_get_new_processes(launch, tmp_path):
    saving = ["--worker_num=2", f"--checkpoint_dir={tmp_path}/saved", "--checkpoint_every=5"]
    first = launch(*saving, SCRIPT).assert_finished()
    faults = [("result", 1, "forward", 7), ("result", 1, "forward", 7)]
    flags = [f"--resume_from={tmp_path}/saved/step_00000005", "--snapshot_every=1000"]
    run = launch("--worker_num=2", *flags, SCRIPT, faults=faults).assert_finished()
    assert "a healthy rank gets a new process, since the job goes back to a checkpoint" in run.console
    assert sorted(run.started()[2:]) == [0, 1]
    assert results_in(run.folder, "own") == results_in(first.folder, "own")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["exit", "user"])
def test_a_fault_before_the_training(train, kind):
    run = train((kind, 1, "before", None))
    assert run.blamed() == [(kind, 1)]


@pytest.mark.long
def test_a_script_that_ends_without_its_training(train):
    assert train(words=["no_training"]).started() == [0, 1]


@pytest.mark.long
def test_an_unknown_stage_ends_the_job(launch):
    run = launch("--worker_num=2", SCRIPT, "lost")
    assert (run.code, run.started()) == (1, [0, 1])
    assert "the stage 'epoch end' has returned 'nowhere', which is no stage" in run.console


@pytest.mark.long
def test_another_number_of_ranks_is_refused(launch, tmp_path):
    launch("--worker_num=2", f"--checkpoint_dir={tmp_path}/saved", "--checkpoint_every=5", SCRIPT).assert_finished()
    run = launch("--worker_num=3", f"--resume_from={tmp_path}/saved/step_00000005", SCRIPT)
    assert run.code == 1
    assert "a trainer cannot resume on another number of ranks than the checkpoint's 2" in run.console
