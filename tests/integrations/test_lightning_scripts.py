"""Less usual scripts under Lightning's Trainer end as they do under torchrun without rankguard."""

import pytest
from launching import JOBS, results_in, torchrun

SCRIPT = JOBS / "lightning_scripts.py"

# An epoch has four batches. With batch norm, StochasticWeightAveraging adds a fourth epoch.
FAULTS = {
    "samplers ema": [
        ("exit", 0, "forward", 2),
        ("device", 1, "forward", 4),
        ("exit", 1, "forward", 6),
        ("exit", 0, "epoch start", 2),
    ],
    "swa": [("device", 0, "forward", 5), ("exit", 1, "epoch start", 2), ("exit", 0, "forward", 14)],
    "norms": [
        ("exit", 1, "batch end", 2),
        ("exit", 0, "epoch end", 0),
        ("device", 0, "forward", 6),
        ("exit", 1, "epoch end", 1),
    ],
    "lbfgs": [("device", 0, "forward", 3), ("exit", 1, "forward", 6)],
}


@pytest.fixture
def train(launch, tmp_path):
    def run_script(words, faults, flags=()):
        (plain := tmp_path / "torchrun").mkdir()
        torchrun(plain, 2, SCRIPT, *words.split())
        run = launch("--worker_num=2", *flags, SCRIPT, "protect", *words.split(), faults=faults).assert_finished()
        assert len(results_in(plain, "trainer")) == 2
        assert results_in(run.folder, "trainer") == results_in(plain, "trainer"), run.console[-6000:]
        assert run.started()[2:] == [rank for kind, rank, *_ in faults if kind == "exit"], run.console[-6000:]
        assert all(event["exact"] for event in run.events("recovered"))
        assert run.warnings() == []
        return run

    return run_script


@pytest.mark.long
@pytest.mark.parametrize("words", FAULTS)
def test_no_step_is_lost(train, words):
    run = train(words, FAULTS[words])
    assert [event["steps_lost"] for event in run.events("recovered")] == [0] * len(run.planned)


@pytest.mark.long
def test_resuming_from_a_checkpoint_inside_an_epoch(train, tmp_path):
    (first := tmp_path / "first").mkdir()
    torchrun(first, 2, SCRIPT, "samplers")
    faults = [("exit", 1, "forward", 6), ("exit", 0, "forward", 7)]
    run = train(f"samplers resume={first}/output/step=6.ckpt", faults)
    assert run.recoveries() == [("replica", 0), ("replica", 1)]


@pytest.mark.long
def test_layers_that_a_callback_unfreezes_have_no_replica(train):
    run = train("finetuning", [("exit", 1, "forward", 5), ("exit", 0, "forward", 10)], flags=["--snapshot_every=3"])
    assert [source for source, _ in run.recoveries()] == ["snapshot", "snapshot"]
    assert "DDP does not average the gradients of the layers that BackboneFinetuning unfreezes" in run.console
    assert len({result["weights"] for result in results_in(run.folder, "trainer")}) == 2


@pytest.mark.long
def test_the_tuner_is_refused_by_name(launch):
    run = launch("--worker_num=2", SCRIPT, "protect", "tuner")
    assert (run.code, run.started()) == (1, [0, 1])
    assert "does not support LearningRateFinder or the Tuner" in run.verdict_line("cause")
