"""What NCCL does and gloo does not, over the test backend. A planted bug shows that each test can fail."""

import fake_nccl
import pytest
from launching import JOBS, results_in

pytestmark = pytest.mark.nccl
long = pytest.mark.long
both_backends = pytest.mark.parametrize("kind", ["nccl", "nccl2"])
NO_SNAPSHOTS = ["--snapshot_every=off"]


@pytest.fixture(params=["protected.py", pytest.param("in_loop.py", marks=long)])
def job(request):
    return JOBS / request.param


@pytest.fixture
def with_bug(launch):
    def run(bug, name, *faults, flags=NO_SNAPSHOTS):
        variables = fake_nccl.variables(bug=bug)
        done = launch("--worker_num=4", *flags, JOBS / "protected.py", name, faults=faults, **variables)
        assert all((done.folder / f"injected_{index}").exists() for index in range(len(faults)))
        return done

    return run


def replaced(run):
    return sorted(run.started()[4:])


def assert_no_step_lost(run):
    assert {event["steps_lost"] for event in run.events("recovered")} == {0}, run.console


LINK_ERROR = ("communication", 2, "vote", 5)


@pytest.mark.parametrize("name", ["zero", "averaged_buffers"])
def test_survivors_keep_state_whose_reading_asks_the_groups(train, name):
    run = train(name, LINK_ERROR, flags=NO_SNAPSHOTS, **fake_nccl.variables())
    assert (run.recoveries(), replaced(run)) == ([("own", 5)], [])
    assert "WARNING" not in run.console


def test_they_lose_it_if_the_abort_unregisters_the_groups(with_bug):
    run = with_bug("abort_unregisters_groups", "zero", LINK_ERROR)
    assert ("own", 5) not in run.recoveries()
    assert any("process group has not been initialized" in run.log(rank) for rank in range(4))


BETWEEN_GROUPS = ("exit", 0, "collectives", 3)


@both_backends
def test_an_abort_that_waits_for_another_groups_kernel_ends(train, kind):
    run = train("nccl_two_groups", BETWEEN_GROUPS, flags=NO_SNAPSHOTS, **fake_nccl.variables(kind, errors="unseen"))
    assert (run.blamed(), replaced(run)) == ([("exit", 0)], [0])
    assert_no_step_lost(run)


def test_it_does_not_if_the_groups_are_aborted_in_turn(with_bug):
    assert replaced(with_bug("aborts_in_turn", "nccl_two_groups", BETWEEN_GROUPS)) == [0, 1, 2, 3]


ALL_ABORTS_HANG = [*(("make_aborts_hang", rank, "top", 2) for rank in (1, 2, 3)), ("exit", 0, "backward", 3)]


def test_ranks_whose_abort_hangs_hand_their_state_over(train):
    run = train("nccl_reading", *ALL_ABORTS_HANG, flags=NO_SNAPSHOTS, **fake_nccl.variables())
    assert (run.blamed(), replaced(run)) == ([("exit", 0)], [0, 1, 2, 3])
    assert run.recoveries() == [("replica", 3)]


def test_a_copy_that_queues_behind_the_stuck_kernel_loses_it_but_ends(with_bug):
    run = with_bug("hand_over_on_the_default_stream", "nccl_reading", *ALL_ABORTS_HANG)
    assert run.assert_finished().recoveries() == [("scratch", 0)]


@long
def test_a_rank_that_is_out_of_its_step_does_not_wait_for_ever_for_its_abort(train):
    faults = [("make_aborts_hang", 1, "top", 2), ("communication", 1, "vote", 3)]
    run = train("nccl_reading", *faults, flags=NO_SNAPSHOTS, **fake_nccl.variables())
    assert (run.blamed(), replaced(run)) == ([("communication", 1)], [1])
    assert_no_step_lost(run)


IN_UPDATE = ("exit", 0, "update", 5)


@both_backends
@pytest.mark.parametrize("name", ["nccl_ring", "nccl_ring_in_batches", "nccl_graph"])
def test_an_update_whose_uncounted_call_was_aborted_is_undone(train, name, kind):
    run = train(name, IN_UPDATE, flags=NO_SNAPSHOTS, **fake_nccl.variables(kind, errors="unseen"))
    assert (run.recoveries(), replaced(run)) == ([("replica", 5)], [0])


@long
def test_an_update_that_waits_for_an_earlier_collective_is_undone_too(train):
    run = train("nccl_late_wait", IN_UPDATE, flags=NO_SNAPSHOTS, **fake_nccl.variables(errors="unseen"))
    assert (run.recoveries(), replaced(run)) == ([("replica", 5)], [0])


@pytest.mark.parametrize(
    ("bug", "name"),
    [
        ("sends_are_not_counted", "nccl_ring"),
        ("replays_are_not_counted", "nccl_graph"),
    ],
)
def test_its_garbage_is_committed_if_nobody_counts_it(with_bug, reference, bug, name):
    run = with_bug(bug, name, IN_UPDATE)
    # Where the ranks' garbage differs, none of them has good state any more.
    assert results_in(run.folder, name) != reference(name) or run.recoveries() == [("scratch", 0)]


def test_state_is_loaded_into_the_tensors_that_a_graph_has_captured(train):
    faults = [("exit", 1, "vote", 3), ("device", 2, "vote", 5)]
    run = train("nccl_graph_addresses", *faults, flags=NO_SNAPSHOTS, **fake_nccl.variables())
    assert run.recoveries() == [("replica", 3), ("replica", 5)]


@long
def test_a_graph_works_on_stale_tensors_if_it_is_not(with_bug, reference):
    run = with_bug("graphs_are_not_seen", "nccl_graph_addresses", ("exit", 1, "vote", 3))
    assert results_in(run.folder, "nccl_graph_addresses") != reference("nccl_graph_addresses")


@long
def test_a_graph_that_is_kept_holds_the_abort_up(with_bug):
    assert replaced(with_bug("graphs_are_kept", "nccl_graph", LINK_ERROR)) == [0, 1, 2, 3]


def test_a_graph_that_outlives_the_function_is_freed_before_its_group(launch, script):
    path = script("""
        import faults, rankguard, torch, torch.distributed as dist

        @rankguard.resilient
        def train(job):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            dist.all_reduce(torch.zeros(1))
            graph.capture_end()
            return graph

        graph = train()
        graph.replay()
        destroy = dist.destroy_process_group

        def trace_and_destroy(group=None):
            faults.trace("destroy", has_graph=graph._is_captured)
            destroy(group)

        dist.destroy_process_group = trace_and_destroy
    """)
    variables = fake_nccl.variables()
    variables["PYTHONPATH"] += f":{JOBS}"
    run = launch("--worker_num=2", path, **variables).assert_finished()
    assert [entry["has_graph"] for entry in run.traced("destroy")] == [False, False]


@both_backends
def test_a_batch_that_is_begun_after_the_abort_does_not_stay_open(train, kind):
    faults = [("delay", 2, "batch", 4), ("exit", 0, "update", 4)]
    run = train("nccl_ring_in_batches", *faults, flags=NO_SNAPSHOTS, TEST_DELAY="2", **fake_nccl.variables(kind))
    assert (run.blamed(), replaced(run)) == ([("exit", 0)], [0])


WHILE_CONNECTING = [("die_in_next_init", 3, "top", 4), LINK_ERROR]


@both_backends
def test_a_death_while_communicators_are_made_costs_no_other_rank_its_process(train, kind):
    run = train("nccl_two_groups", *WHILE_CONNECTING, flags=NO_SNAPSHOTS, **fake_nccl.variables(kind))
    assert (run.blamed(), replaced(run)) == ([("communication", 2), ("exit", 3)], [3])
    assert_no_step_lost(run)


@long
def test_it_costs_all_theirs_if_the_main_thread_makes_them(with_bug):
    assert replaced(with_bug("connects_in_the_main_thread", "nccl_two_groups", *WHILE_CONNECTING)) == [0, 1, 2, 3]


@both_backends
def test_a_broken_link_is_a_communication_fault_though_nothing_is_raised(train, kind):
    run = train("nccl_reading", ("cut", 2, "collectives", 4), flags=NO_SNAPSHOTS, **fake_nccl.variables(kind))
    assert ([kind for kind, _ in run.blamed()], replaced(run)) == (["communication"], [])
    assert not any(entry["is_garbage"] for entry in run.traced("mean"))
    assert_no_step_lost(run)


@long
def test_a_link_that_stalls_with_no_error_costs_no_rank_its_process(train):
    flags = ["--hang_timeout=8", *NO_SNAPSHOTS]
    run = train("nccl_reading", ("cut", 2, "collectives", 6), flags=flags, **fake_nccl.variables(errors="unseen"))
    assert (run.blamed(), replaced(run)) == ([("communication", None)], [])
    assert_no_step_lost(run)


def test_a_tail_whose_collective_is_aborted_costs_no_step_and_goes_no_further(train):
    faults = [("exit", 0, "update", 4), ("exit", 1, "update", 5)]
    run = train("nccl_tail", *faults, flags=NO_SNAPSHOTS, **fake_nccl.variables(errors="unseen"))
    assert run.recoveries() == [("replica", 5), ("replica", 6)]
    assert {entry["step"] for entry in run.traced("past the barrier")} == {0, 2, 6}


def test_garbage_from_a_peers_abort_is_never_committed(train):
    faults = [("exit", 0, "backward", 2), ("communication", 1, "update", 4), ("exit", 3, "update", 6)]
    run = train("nccl_ring", *faults, flags=NO_SNAPSHOTS, **fake_nccl.variables(peer_abort="garbage"))
    assert run.blamed() == [(kind, rank) for kind, rank, _, _ in faults]
    assert run.recoveries() == [("replica", 2), ("own", 4), ("replica", 6)]


@pytest.mark.parametrize("name", ["nccl_reading", "nccl_reading_in_tail"])
@pytest.mark.parametrize(("bug", "culprit"), [("", 1), pytest.param("only_frames_show_waiting", 0, marks=long)])
def test_a_rank_that_hangs_is_told_from_one_that_waits_for_it_in_a_line_of_the_script(launch, name, bug, culprit):
    flags = ["--worker_num=2", "--hang_timeout=4", JOBS / "protected.py", name]
    run = launch(*flags, faults=[("sleep", 1, "collectives", 6)], **fake_nccl.variables(bug=bug))
    assert run.assert_finished().blamed()[0] == ("hang", culprit)
