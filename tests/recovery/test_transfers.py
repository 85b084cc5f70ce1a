"""Large state goes straight into a replacement's tensors, once, and faults on its way still end in torchrun's bits.

The job has two frozen weights, and two that train, with two moments each.
"""

from collections import Counter

import pytest
from launching import JOBS, results_in, torchrun

JOB = JOBS / "large_state.py"
RANKS = 3
KILL = ("exit", 2, "top", 7)
FROZEN = 2
TRAINED = 2
MOMENTS = 4

long = pytest.mark.long
with_and_without_block = pytest.mark.parametrize("block", ["block", "no_block"])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    results = {}

    def results_with(*options, ranks=RANKS):
        if (key := (ranks, options)) not in results:
            folder = tmp_path_factory.mktemp("plain")
            torchrun(folder, ranks, JOB, *options)
            results[key] = results_in(folder, "large")
            assert len(results[key]) == ranks
        return results[key]

    return results_with


@pytest.fixture
def recover(launch, plain):
    def run_job(*options, faults=(KILL,), flags=()):
        run = launch(f"--worker_num={RANKS}", "--snapshot_every=off", *flags, JOB, *options, faults=faults)
        run.assert_finished()
        assert results_in(run.folder, "large") == plain(*{"hidden_write"}.intersection(options)), run.console[-6000:]
        assert {(event["source"], event["steps_lost"]) for event in run.events("recovered")} == {("replica", 0)}
        return run

    return run_job


def by_rank(run, what):
    counts = Counter(entry["rank"] for entry in run.traced(what))
    return [counts[rank] for rank in range(RANKS)]


@long
@pytest.mark.ci
@with_and_without_block
def test_each_buffer_is_sent_once_into_its_tensor_and_not_copied(recover, block):
    run = recover(block)
    changing = TRAINED + MOMENTS
    assert by_rank(run, "sent") == [changing, 0, 0]
    assert [(entry["buffers"], entry["kept"]) for entry in run.traced("received")] == [(changing, changing)]
    # A rank that leaves the function copies only what outlives that, which is the weight in a global of `faults`.
    assert by_rank(run, "copied") == ([0, 0, 0] if block == "block" else [1, 1, 0])
    # A rank that sets up again checks what it has copied into its new weights. The donor checks its frozen ones.
    bystander = changing if block == "block" else changing + FROZEN + TRAINED
    assert by_rank(run, "hashed") == [bystander + FROZEN, bystander, FROZEN]


@long
@with_and_without_block
def test_state_on_a_device_is_copied_there_and_only_by_a_rank_that_leaves_the_function(recover, block):
    run = recover(block, "device")
    copied = 0 if block == "block" else FROZEN + TRAINED + MOMENTS
    assert by_rank(run, "copied") == [copied, copied, 0]
    assert by_rank(run, "fetched")[:2] == [0, 0]


@long
def test_a_frozen_weight_that_the_replacement_lacks_is_sent(recover):
    run = recover("block", "other_frozen", flags=["--no_standby"])
    assert by_rank(run, "sent") == [TRAINED + MOMENTS + 1, 0, 0]


@long
@with_and_without_block
def test_a_write_to_a_frozen_weight_that_no_sign_shows_reaches_the_replacement(recover, block):
    run = recover(block, "hidden_write")
    assert [kind for kind, _ in run.blamed()] == ["exit", "communication"]


@long
def test_a_donor_does_not_pass_on_a_frozen_weight_that_is_corrupt(launch, plain):
    run = launch("--worker_num=4", "--snapshot_every=100", JOB, "block", faults=[("flip", 0, "hidden write", 5), KILL])
    assert results_in(run.assert_finished().folder, "large") == plain(ranks=4)
    assert any("'model' on rank 0 differs from the majority's" in warning for warning in run.warnings())


@long
@pytest.mark.parametrize("point", ["send small", "send large"])
def test_bytes_that_change_on_their_way_are_sent_again(recover, point):
    run = recover("block", faults=[KILL, ("flip", 0, point, None)])
    assert "with other bytes than its donor had" in run.console
    assert [kind for kind, _ in run.blamed()] == ["exit", "communication"]


@long
@with_and_without_block
@pytest.mark.parametrize(("rank", "point"), [(0, "sent"), (2, "received")])
def test_a_kill_during_the_transfer(recover, block, rank, point):
    run = recover(block, faults=[KILL, ("exit", rank, point, None)])
    assert run.blamed() == [("exit", 2), ("exit", rank)]


@long
@with_and_without_block
def test_a_replacement_donates_what_it_has_loaded_whatever_the_script_does_on_its_way_out(recover, block):
    faults = [
        KILL,
        ("user", 2, "on_repair", None),
        ("exit", 0, "on_stop again", None),
        ("exit", 1, "on_stop again", None),
    ]
    run = recover(block, "spoils", faults=faults)
    assert sorted(run.blamed()) == [("exit", 0), ("exit", 1), ("exit", 2), ("user", 2)]


@long
def test_a_rank_whose_memory_is_spoiled_receives_into_its_tensors(recover):
    run = recover("block", faults=[("device", 1, "top", 7)])
    assert run.blamed() == [("device", 1)]
    sent = TRAINED + MOMENTS + 1
    assert [(entry["buffers"], entry["kept"]) for entry in run.traced("received")] == [(sent, sent)]


@long
def test_a_second_fault_does_not_make_a_spoiled_rank_trust_its_tensors_again(recover):
    run = recover("block", faults=[("device", 1, "top", 7), ("exit", 0, "sending", None)])
    assert run.blamed() == [("device", 1), ("exit", 0)]
