"""Whole jobs under random faults. The invariants are in invariants.py, and replay.py runs one seed alone."""

from collections import Counter

import pytest
from simulation.faults import KINDS, WORKER_MOMENTS
from simulation.job import SimJob
from simulation.replay import trace_of

SEEDS = 3_000
BATCH = 750
WIDE_SEEDS = 200
SOAK_SEEDS = 100_000
SOAK_BATCH = 5_000
COVERAGE = (
    *KINDS,
    *(f"kill in {moment}" for moment in WORKER_MOMENTS),
    *(f"recovery from {source}" for source in ("own", "replica", "snapshot", "buddy", "checkpoint", "scratch")),
    *(f"exit code {code}" for code in (0, 1, 75)),
    "report sent again",
    "split vote",
    "tail finished after a stop",
    "stuck rank",
    "retired host",
    "last save from the ranks",
    "bound on redone steps",
)


def run_seeds(seeds, coverage=COVERAGE):
    seen = Counter()
    failed = []
    for seed in seeds:
        try:
            seen.update(SimJob(seed).run())
        except Exception:
            failed.append(seed)
    if failed:
        pytest.fail(f"seeds {failed} fail. The first:\n{trace_of(failed[0])}", pytrace=False)
    assert [event for event in coverage if not seen[event]] == []


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_the_invariants_hold(first):
    run_seeds(range(first, first + BATCH))


def test_the_invariants_hold_where_hosts_know_only_some_others():
    run_seeds(range(-1, -WIDE_SEEDS, -1), coverage=(*KINDS, "recovery from buddy", "last save from the ranks"))


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, SOAK_SEEDS, SOAK_BATCH))
def test_the_invariants_hold_in_a_soak(first):
    run_seeds(range(first, first + SOAK_BATCH))


def test_a_seed_repeats_itself():
    for seed in range(20):
        assert trace_of(seed) == trace_of(seed)
