"""Under NCCL, a repair goes from several donors' tensors straight into the receiver's, and not through the host."""

import functools
from collections import Counter

import fake_nccl
import launching
import pytest
from launching import JOBS, json_lines, results_in

JOB = JOBS / "device_repair.py"
MATRIX_BYTES = 256 * 256 * 4
CHANGING_BYTES = 6 * MATRIX_BYTES  # two weights with two moments each; a third weight is frozen
KILL = ("exit", 1, "top", 4)

pytestmark = pytest.mark.nccl
long = pytest.mark.long
with_and_without_block = pytest.mark.parametrize("block", ["block", "no_block"])
in_each_kind_of_job = pytest.mark.parametrize(
    "words", ["block", pytest.param("no_block", marks=long), pytest.param("trainer", marks=long)]
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.cache
    def results_with(ranks, *words):
        folder = tmp_path_factory.mktemp("unbroken")
        run = launching.start(folder, f"--worker_num={ranks}", JOB, *words, **fake_nccl.variables())
        results = results_in(run.wait().assert_finished().folder, "repaired")
        assert len(results) == ranks
        return results

    return results_with


@pytest.fixture
def recover(launch, unbroken):
    def run_job(*words, faults=(KILL,), ranks=3, flags=(), **behaviour):
        arguments = [f"--worker_num={ranks}", "--snapshot_every=off", *flags, JOB, *words]
        run = launch(*arguments, faults=faults, **fake_nccl.variables(**behaviour))
        layout = sorted({"hsdp", "zero", "average"}.intersection(words))
        assert results_in(run.assert_finished().folder, "repaired") == unbroken(ranks, *layout), run.console[-6000:]
        assert {(event["source"], event["steps_lost"]) for event in run.events("recovered")} == {("replica", 0)}
        return run

    return run_job


def sizes(run, what):
    """By rank."""
    totals = Counter()
    for entry in run.traced(what):
        totals[entry["rank"]] += entry["size"]
    return dict(totals)


def through_the_host(run):
    return run.traced("received through the host") + run.traced("copied to the host")


def peers_of_first_batch(run, what, rank):
    return next(entry["peers"] for entry in run.traced(what) if entry["rank"] == rank)


def went_straight(run):
    """The ranks all of whose messages were in the memory of the tensors that they train on afterwards."""
    spans = {entry["rank"]: entry["spans"] for entry in run.traced("tensors")}
    messages = [
        (entry["rank"], at) for entry in run.traced("sent") + run.traced("received") for at in entry["addresses"]
    ]
    astray = {rank for rank, at in messages if not any(start <= at < start + size for start, size in spans[rank])}
    return sorted({rank for rank, _ in messages} - astray)


@in_each_kind_of_job
def test_two_donors_send_at_once_straight_into_the_replacements_tensors(recover, words):
    run = recover(words)
    assert sizes(run, "received") == {1: CHANGING_BYTES}
    assert peers_of_first_batch(run, "received", 1) == [0, 2]
    assert all(0.45 < size / CHANGING_BYTES < 0.55 for size in sizes(run, "sent").values())
    assert not through_the_host(run)
    # A donor that has entered the function again has new weights by now.
    assert went_straight(run) == ([1] if words == "no_block" else [0, 1, 2])


@long
@with_and_without_block
def test_two_receivers_are_served_at_once(recover, block):
    run = recover(block, ranks=4, faults=[KILL, ("exit", 3, "top", 4)])
    assert sizes(run, "received") == {1: CHANGING_BYTES, 3: CHANGING_BYTES}
    assert [peers_of_first_batch(run, "sent", donor) for donor in (0, 2)] == [[1, 3]] * 2
    assert not through_the_host(run)


@long
@with_and_without_block
def test_under_hsdp_a_shard_comes_from_the_ranks_that_hold_it(recover, block):
    run = recover(block, "hsdp", ranks=6)
    assert sizes(run, "received") == {1: CHANGING_BYTES // 2}
    assert peers_of_first_batch(run, "received", 1) == [3, 5]
    assert not through_the_host(run)
    assert 1 in went_straight(run)


@long
@with_and_without_block
def test_under_zero_a_rank_whose_weights_differ_gets_those_and_keeps_its_shard(recover, block):
    run = recover(block, "zero", faults=[("flip", 1, "top", 4), ("user", 1, "forward", 4)], flags=["--audit_every=off"])
    assert sizes(run, "received") == {1: 2 * MATRIX_BYTES}
    assert peers_of_first_batch(run, "received", 1) == [0, 2]
    assert not through_the_host(run)
    assert 1 in went_straight(run)


@long
@pytest.mark.parametrize("fault", [("user", 1, "update", 4), ("device", 1, "top", 4)])
def test_a_rank_that_stays_in_its_loop_receives_into_the_tensors_that_it_has(recover, fault):
    run = recover("block", faults=[fault])
    assert (run.blamed(), sorted(run.started())) == ([fault[:2]], [0, 1, 2])
    assert "enters the resilient function again" not in run.console
    assert sorted(sizes(run, "sent")) == [0, 2]
    assert not through_the_host(run)
    assert went_straight(run) == [0, 1, 2]


@in_each_kind_of_job
@pytest.mark.parametrize("rank", [0, 1], ids=["donor", "receiver"])
def test_a_kill_in_the_middle_of_the_transfer(recover, words, rank):
    run = recover(words, faults=[KILL, ("exit", rank, "batch", 3)])
    assert run.blamed() == [("exit", 1), ("exit", rank)]
    assert not through_the_host(run)


@long
@pytest.mark.parametrize("behaviour", [{"kind": "nccl2"}, {"errors": "unseen"}, {"peer_abort": "garbage"}], ids=str)
def test_a_donor_dies_in_the_middle_however_nccl_takes_that(recover, behaviour):
    run = recover("block", ranks=4, faults=[KILL, ("exit", 0, "batch", 3)], **behaviour)
    assert run.blamed() == [("exit", 1), ("exit", 0)]
    assert sorted(run.started()) == [0, 0, 1, 1, 2, 3]


@long
def test_a_rank_in_its_loop_does_not_keep_what_a_dead_donor_has_half_sent(recover):
    run = recover("block", faults=[("user", 1, "update", 4), ("exit", 2, "batch", 3)])
    assert run.blamed() == [("user", 1), ("exit", 2)]
    assert run.traced("sent")[-1]["rank"] == 0
    assert peers_of_first_batch(run, "received", 2) == [0]


@long
def test_an_error_that_leaves_a_batch_open_does_not_spoil_the_donors_later_collectives(recover):
    run = recover("block", faults=[KILL, ("communication", 0, "inside batch", 2)])
    assert run.blamed() == [("exit", 1), ("communication", 0)]
    assert sorted(run.started()) == [0, 1, 1, 2]


@long
def test_donors_on_another_host_take_part(cluster, unbroken):
    cluster.plan(JOB, "block", flags=["--snapshot_every=off"], faults=[KILL], **fake_nccl.variables())
    hosts = cluster.start_in_order("first", "second")
    assert cluster.results(*hosts, name="repaired") == unbroken(4)
    received = [entry for entry in json_lines(cluster.folder / "trace.jsonl") if entry["what"] == "received"]
    assert received[0]["peers"] == [0, 2, 3]
    assert sum(entry["size"] for entry in received) == CHANGING_BYTES


@long
def test_bytes_that_change_on_their_way_are_sent_again(recover):
    run = recover("block", faults=[KILL, ("flip", 2, "garble", 2)])
    assert "with other bytes than its donor had" in run.console
    assert [kind for kind, _ in run.blamed()] == ["exit", "communication"]


@long
@with_and_without_block
def test_any_dtype_and_layout_goes_over_the_group_and_a_host_array_does_not(recover, block):
    run = recover(block, "average")
    assert sizes(run, "received") == {1: CHANGING_BYTES + 256 * (256 * (8 + 2 + 4 + 4) + 257)}
    assert [entry["size"] for entry in run.traced("received through the host")] == [MATRIX_BYTES]
    assert not run.traced("copied to the host")


@long
@with_and_without_block
def test_a_full_device_still_receives_its_weights_and_moments(recover, block):
    run = recover(block, "average", "full")
    assert sizes(run, "received") == {1: CHANGING_BYTES}
    assert 1 in went_straight(run)
    assert 1 not in sizes(run, "copied to the host")


@long
def test_a_rank_that_finds_only_after_the_transfer_that_it_cannot_stay_enters_again(recover):
    run = recover("block", "average", faults=[("user", 1, "update", 4), ("user", 1, "load", None)])
    assert run.blamed() == [("user", 1)]
    assert "enters the resilient function again, since the broken step has changed the form" in run.console


@long
def test_state_that_is_to_be_encrypted_does_not_go_over_the_group(recover):
    run = recover("block", flags=["--encrypt_state"])
    assert not run.traced("sent")
    assert sizes(run, "received through the host") == {1: CHANGING_BYTES}
