"""State that transformers and TRL keep in their own objects comes back, so a script ends as under torchrun."""

import os

import pytest
from launching import JOBS, results_in, torchrun

from rankguard.worker.frameworks.torch.rng import any_generator
from rankguard.worker.local_state.rng import find_generators

pytestmark = pytest.mark.long

SCRIPT = JOBS / "transformers_scripts.py"
MASKING_FAULTS = [("device", 0, "window", 1), ("communication", 1, "evaluation", 3), ("exit", 0, "window", 5)]
FAULTS = {
    "masking": MASKING_FAULTS,
    "masking_in_workers": MASKING_FAULTS,
    "moving_reference": [("device", 1, "step end", 2), ("exit", 0, "window", 4), ("exit", 1, "step end", 6)],
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_ends_as_under_torchrun(launch, tmp_path, name):
    (plain := tmp_path / "torchrun").mkdir()
    torchrun(plain, 2, SCRIPT, name)
    run = launch("--worker_num=2", SCRIPT, name, faults=FAULTS[name]).assert_finished()
    assert len(results_in(plain, "trainer")) == 2
    assert results_in(run.folder, "trainer") == results_in(plain, "trainer"), run.console[-6000:]
    assert run.started()[2:] == [rank for kind, rank, *_ in run.planned if kind == "exit"], run.console[-6000:]
    assert [event["steps_lost"] for event in run.events("recovered")] == [0] * len(run.planned), run.console[-6000:]
    assert run.warnings() == []


def test_a_search_has_the_masking_collator_make_its_generator_once():
    from transformers import DataCollatorForLanguageModeling

    collator = DataCollatorForLanguageModeling(None, mlm=False, seed=3)
    assert (collator.generator, collator._generator_pid) == (None, None)
    assert list(find_generators([collator], "collate", any_generator)) == ["collate.0.generator"]
    generator = collator.generator
    assert (generator.initial_seed(), collator._generator_pid) == (3, os.getpid())
    find_generators([collator], "collate", any_generator)
    assert collator.generator is generator
