"""Which snapshot the hosts keep while they take the next."""

import pytest

from rankguard.state.memory.holdings import NO_SNAPSHOT, Holdings, snapshot_to_keep


def host(own=(), replicated=(), unwritten=(), kept=NO_SNAPSHOT):
    return Holdings(kept, frozenset(own), frozenset(replicated), frozenset(unwritten)).as_numbers()


BOTH = host([1, 2], [1, 2], kept=1)
CASES = {
    "nothing yet": ([host(), host()], NO_SNAPSHOT),
    "the newest that all buddies have": ([BOTH, BOTH], 2),
    "one buddy lacks the newest": ([BOTH, host([1, 2], [1], kept=1)], 1),
    "one host had no memory for the newest": ([BOTH, host([1], [1], kept=1)], 1),
    "a fault has kept the last agreement from one host": ([BOTH, host([2], [2], kept=2)], 2),
    "one buddy has none": ([BOTH, host([1, 2], kept=1)], 2),
    "a host is new": ([BOTH, host()], 1),
    "a host is new, and another has agreed on more": ([BOTH, host([2], [2], kept=2), host()], 2),
    "one host still writes the older": ([BOTH, host([1, 2], [1, 2], [1], kept=1)], 1),
    "that one would not outlast a host": ([host([1, 2], [2], kept=1), host([1, 2], [1, 2], [1], kept=1)], 2),
    "both wait for the disk": ([BOTH, host([1, 2], [1, 2], [1, 2], kept=1)], 2),
}


@pytest.mark.parametrize(("hosts", "kept"), CASES.values(), ids=CASES)
def test_what_is_kept(hosts, kept):
    assert snapshot_to_keep(hosts, by_steps=False) == snapshot_to_keep(hosts[::-1], by_steps=False) == kept


def test_snapshots_by_steps_wait_for_the_disk_and_keep_the_newest():
    assert snapshot_to_keep([BOTH, host([1, 2], [1, 2], [1], kept=1)], by_steps=True) == 2
