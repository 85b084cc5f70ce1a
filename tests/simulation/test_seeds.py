"""Whole jobs under random faults. The invariants are in referee.py, and replay.py runs one seed alone."""

from collections import Counter

import pytest
from simulation.faults import KINDS, PHASES
from simulation.job import Job
from simulation.replay import story_of

SEEDS, SOAK_SEEDS = 3_000, 100_000
BATCH, SOAK_BATCH = 750, 5_000
COVERAGE = (
    *KINDS,
    *(f"kill in {phase}" for phase in PHASES),
    *(f"recovery from {source}" for source in ("own", "replica", "snapshot", "buddy", "checkpoint", "scratch")),
    *(f"exit code {code}" for code in (0, 1, 75)),
    "report sent again",
    "split gate",
    "stuck rank",
    "retired host",
    "last save from the ranks",
)


def run_seeds(seeds):
    seen, failed = Counter(), []
    for seed in seeds:
        try:
            seen.update(Job(seed).run())
        except Exception:
            failed.append(seed)
    if failed:
        pytest.fail(f"seeds {failed} fail. The first:\n{story_of(failed[0])}", pytrace=False)
    assert [event for event in COVERAGE if not seen[event]] == []


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_the_invariants_hold(first):
    run_seeds(range(first, first + BATCH))


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, SOAK_SEEDS, SOAK_BATCH))
def test_the_invariants_hold_in_a_soak(first):
    run_seeds(range(first, first + SOAK_BATCH))


def test_a_seed_repeats_itself():
    for seed in range(20):
        assert story_of(seed) == story_of(seed)
