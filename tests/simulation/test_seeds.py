"""Whole jobs under random faults. The invariants are in referee.py, and replay.py runs one seed alone."""

from collections import Counter

import pytest
from simulation.faults import KINDS, PHASES
from simulation.job import Job
from simulation.referee import Violation
from simulation.replay import story_of

SEEDS, SOAK_SEEDS = 3_000, 100_000
BATCH, SOAK_BATCH = 750, 5_000
# An open bug. A controller dies while the ranks resume from saved state, and the next one dies before it has
# told the agents that they did. The third goes back to that state again, and the steps since are redone.
FORGETS_A_RESUMPTION = (5807,)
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
    for seed in sorted(set(seeds).difference(FORGETS_A_RESUMPTION)):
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


@pytest.mark.xfail(strict=True, raises=Violation, reason="agents do not recollect that their ranks have resumed")
@pytest.mark.parametrize("seed", FORGETS_A_RESUMPTION)
def test_a_resumption_outlives_two_controllers(seed):
    Job(seed).run()


def test_a_seed_repeats_itself():
    for seed in range(20):
        assert story_of(seed) == story_of(seed)
