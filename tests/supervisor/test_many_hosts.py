"""A large job's controller: what each host is told, that no cost grows faster than the job, and that it may lag."""

import sys
from collections import Counter

import pytest
from simulation.large.host import COMMIT_INDEX
from simulation.large.job import EVENTS, LargeJob, play

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL
from rankguard.proto.membership import is_whole
from rankguard.supervisor.core import Core


def costs_of(event, hosts):
    """Its messages and bytes, and the lines of Python that the core runs for it."""
    lines = 0

    def count(frame, what, _):
        nonlocal lines
        lines += 1
        return count

    def traced(work):
        before = sys.gettrace()
        sys.settrace(count)
        try:
            return work()
        finally:
            sys.settrace(before)

    traffic = play(event, hosts, 2, traced)
    return traffic + Counter(lines=lines)


@pytest.mark.parametrize("event", EVENTS)
def test_no_cost_grows_faster_than_the_job(event):
    """Sixty more hosts cost the same, however many there were. Larger numbers take a few more bytes."""
    small, medium, large = (costs_of(event, hosts) for hosts in (130, 190, 250))
    assert large["lines"] > medium["lines"] > small["lines"]
    assert [name for name in large if large[name] - medium[name] > 1.02 * (medium[name] - small[name]) + 20] == []


@pytest.mark.parametrize("size", [1, 8])
def test_a_recovery_takes_six_messages_from_a_host_of_any_size(size):
    small, large = (play("a rank's recovery", hosts, size, lambda work: work()) for hosts in (10, 20))
    assert large["messages in"] - small["messages in"] == 10 * 6


def started(hosts=70, size=2, **settings):
    job = LargeJob(hosts, size, **settings)
    job.start()
    job.train()
    return job


def slots_known_to(host):
    return [slot.index for slot in host.placement.membership.slots]


def test_a_host_knows_its_neighbours_the_oldest_and_what_has_changed():
    job = started(spares=1)
    oldest, *_, spare = job.hosts
    assert slots_known_to(job.hosts[30]) == [0, 29, 30, 31]
    assert is_whole(oldest.placement.membership) and is_whole(spare.placement.membership)
    job.lose_host(0)
    assert slots_known_to(job.hosts[30]) == [0, 1, 29, 30, 31]
    assert [slot.index for slot in job.hosts[30].last["membership_change"].membership_change.slots] == [0]
    assert job.hosts[30].placement.oldest.agent == job.hosts[1].name
    assert job.hosts[69].placement.buddy.agent == spare.name
    assert is_whole(job.hosts[1].placement.membership) and is_whole(spare.placement.membership)


def test_an_order_to_form_names_all_that_a_host_must_reach_and_no_more():
    job = started(spares=1)
    job.lose_host()
    hosts = [host for host in job.hosts if "form" in host.last]
    forms = {rank: host.last["form"].form for host in hosts for rank in host.ranks}
    transfers = list(forms[14].transfers)
    assert [transfer.receiver for transfer in transfers] == [14, 15]
    for transfer in transfers:
        ranks = {transfer.receiver, transfer.donor, *transfer.other_donors}
        for rank in ranks:
            assert transfer in forms[rank].transfers
            assert all(forms[rank].peers.endpoints[other] == forms[other].peers.endpoints[other] for other in ranks)
    peers = forms[100].peers
    assert (sorted(peers.endpoints), list(forms[100].transfers)) == ([0, peers.parent, 100, 101], [])
    children = [(child, rank) for rank, form in forms.items() if rank % 2 == 0 for child in form.peers.children]
    assert sorted(children) == [(rank, forms[rank].peers.parent) for rank in range(2, 140, 2)]


def test_only_the_oldest_host_is_told_where_every_rank_file_is():
    job = started(sharded=True)
    job.kill_only_holder()
    first, other = (job.hosts[node].last["form"].form.saved for node in (0, 30))
    assert (sorted(first.rank_files), sorted(other.rank_files)) == (list(range(140)), [0, 60, 61])
    assert other.directory == job.hosts[0].placement.slot.snapshot_server


def test_the_buddy_of_a_lost_host_learns_what_it_needs_for_the_last_save():
    job = started()
    job.lose_host_for_good()
    buddy = job.hosts[8]
    plan = buddy.last["list_saved"].list_saved.final_snapshot
    assert (plan.commit_index, [transfer.receiver for transfer in plan.transfers]) == (COMMIT_INDEX, [14, 15])
    for transfer in plan.transfers:
        donor = job.hosts[transfer.donor // 2]
        assert buddy.placement.slot_with(transfer.donor).agent == donor.name
        assert transfer in donor.last["list_saved"].list_saved.final_snapshot.transfers
    assert dict(plan.writers) == {0: 0}
    assert sorted(buddy.last["persist"].persist.saved.rank_files) == [0, 14, 15, 16, 17]


def test_a_slot_that_no_host_can_tell_of_waits_for_its_holder():
    job = started()
    job.lose_controller(with_nodes=[0, 20, 21, 22])
    lost = [(fields["rank"], fields["host"]) for event, fields in job.events if event == "fault"]
    assert lost == [(0, "host00000"), (40, "host00020"), (42, "unknown"), (44, "host00022")]
    job.connect(job.hosts[21])
    job.wait(0)
    assert "refusal" not in job.hosts[21].last
    assert list(job.hosts[21].last["start"].ranks) == [42, 43]


def test_a_replaced_host_is_fenced_by_a_new_controller_that_has_not_heard_from_its_neighbours():
    job = started(spares=1)
    job.lose_host(21)
    job.lose_controller(with_nodes=[0, 20, 22, 70])
    job.connect(job.hosts[21])
    job.wait(0)
    assert "another host has taken its ranks" in job.hosts[21].last["refusal"].refusal.reason


def test_the_oldest_host_hears_of_every_start_and_every_fault_and_any_other_of_its_own():
    job = started()
    job.kill_all_ranks()
    oldest, other = job.hosts[0], job.hosts[30]
    assert (oldest.counts["worker_started"], oldest.counts["fault"]) == (2 * 140, 140)
    assert (other.counts["worker_started"], other.counts["fault"]) == (2 * 2, 8 + 2)


def joined(hosts, world_size):
    core = Core()
    job = pb.JobSpec(world_size=world_size, uses_api=True, host_seconds=2.5)
    for node in range(hosts):
        hello = pb.Hello(protocol=PROTOCOL, agent=str(node), node=node, size=1, job=job)
        core.handle(pb.AgentMessage(hello=hello), 0, str(node))
    return core


def test_many_hosts_that_wait_are_told_once_who_is_missing():
    core = joined(99, world_size=100)
    told = []
    for now in range(20):
        for node in range(99):
            core.handle(pb.AgentMessage(), now, str(node))
        told += core.tick(now)
    assert [order.notice.sentence.rpartition("; ")[2] for order in told] == ["missing: node 99 (1 rank of 100)"]


def lost_at(now, heard):
    """The hosts of a hundred that are given up, if these were last heard at these times and the rest at 0."""
    core = joined(100, world_size=100)
    for node, time in heard.items():
        core.handle(pb.AgentMessage(health=pb.HealthBatch()), time, str(node))
    return [int(order.agents[0]) for order in core.tick(now) if order.HasField("refusal")]


def test_hosts_that_are_silent_while_most_speak_are_lost_on_time():
    heard = dict.fromkeys(range(3, 100), 2.0)
    assert (lost_at(2.4, heard), lost_at(2.6, heard)) == ([], [0, 1, 2])


def test_a_controller_that_has_read_few_hosts_lately_gives_none_up_yet():
    assert lost_at(8, dict.fromkeys(range(20), 7.9)) == []


def test_most_hosts_can_be_lost_at_once_all_the_same():
    assert lost_at(33, dict.fromkeys(range(20), 32.9)) == list(range(20, 100))
