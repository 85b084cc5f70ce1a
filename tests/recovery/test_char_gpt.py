"""examples/char_gpt.py names only its model and its optimizer, and recovers to the same bits."""

import re
import string
from pathlib import Path

import pytest

pytestmark = [pytest.mark.long, pytest.mark.ci]

EXAMPLE = Path(__file__).parents[2] / "examples/char_gpt.py"
TINY = ["--context=8", "--width=16", "--layers=1", "--eval_batches=2", "--eval_interval=3", "--scale_growth_interval=4"]
SHORT = ["--max_steps=24", "--warmup_steps=2", "--max_rate=0.03"]
KILLED_STEP = 16


@pytest.fixture
def task(tmp_path):
    """The text ends in its letters in another order, so the score improves at first, and then gets worse."""
    text = tmp_path / "text.txt"
    text.write_text(string.ascii_letters + "abcd" * 500 + "dcba" * 60)
    return [EXAMPLE, f"--text={text}", *TINY, *SHORT]


def scores_of(run):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): val loss ([\d.]+)", run.log(0))}


def test_it_gets_through_a_drill(launch, task):
    run = launch("--worker_num=2", "--kinds=kill,device,link,nan", "--faults=5", "--seed=1", *task, verb="drill")
    compared = re.search(r"The bits are the same through 5 faults, after each of 24 steps: (.*)", run.console)
    assert compared, run.console
    assert {"model", "optimizer", "scaler", "inputs", "targets", "best_val_loss"} <= set(
        re.findall(r"\w+", compared[1])
    )
    run.assert_finished()


def test_a_worse_score_after_a_kill_does_not_replace_the_best_checkpoint(launch, task):
    clean = launch("--worker_num=2", *task).assert_finished()
    scores = scores_of(clean)
    assert 0 < min(scores, key=scores.get) < KILLED_STEP < max(scores)

    killed = launch("--worker_num=2", f"--inject=exit:0:{KILLED_STEP}", *task).assert_finished()
    assert killed.blamed() == [("exit", 0)]
    assert killed.recoveries() == [("replica", KILLED_STEP)]
    assert scores_of(killed) == scores
    assert (killed.folder / "out/best.pt").read_bytes() == (clean.folder / "out/best.pt").read_bytes()
