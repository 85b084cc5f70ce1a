"""Which ranks share the sending of a repair. The scenarios cover the rest of the plan."""

from collections import Counter

import pytest

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.policy.repair_plan import plan_repair


def report(holds=(), needs=(0,), digest=1):
    parts = [pb.PartSummary(name=name, digests={"model": digest}) for name in holds]
    copies = [pb.CopySummary(commit_index=5, step=4, parts=parts)] if holds else []
    return pb.Ready(copies=copies, own_commits=[5], needs={5: pb.NeededParts(parts=needs)})


def donors_of(plan, receiver):
    transfers = [transfer for transfer in plan.transfers if transfer.receiver == receiver]
    return [donor for transfer in transfers for donor in (transfer.donor, *transfer.other_donors)]


@pytest.mark.parametrize(("ranks", "donors"), [(2, 1), (3, 2), (5, 4), (64, 4)])
def test_a_rank_has_up_to_four_donors(ranks, donors):
    plan = plan_repair({rank: report([0] if rank else []) for rank in range(ranks)})
    assert len(set(donors_of(plan, 0)) - {0}) == len(donors_of(plan, 0)) == donors


def test_the_ranks_of_a_lost_host_spread_over_the_donors():
    plan = plan_repair({rank: report([0] if rank >= 8 else []) for rank in range(40)})
    assert Counter(donor for rank in range(8) for donor in donors_of(plan, rank)) == dict.fromkeys(range(8, 40), 1)


def test_a_rank_that_was_outvoted_gives_nothing():
    plan = plan_repair({0: report(), 1: report([0]), 2: report([0]), 3: report([0], digest=2)})
    assert sorted(donors_of(plan, 0)) == sorted(donors_of(plan, 3)) == [1, 2]


def test_each_part_has_donors_that_hold_it_and_none_is_named_twice():
    needs = {rank: (0, 1 + rank % 4) for rank in range(12)}
    plan = plan_repair({rank: report(parts if rank else (), parts) for rank, parts in needs.items()})
    donors = donors_of(plan, 0)
    assert {4, 8} <= set(donors)
    assert len(donors) == len(set(donors)) <= 8
