"""What jobs cost on a stand-in for a GPU, and that they come through faults there to the same bits."""

import functools

import launching
import pytest
from launching import JOBS, results_in

long = pytest.mark.long
STEADY = (3, 5, 6, 9, 10)  # those after the first three that end in no audit and no report of the state's size
SMALL_BYTES = 256 << 10
JOB = JOBS / "on_stand_in_device.py"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    def run(*options):
        folder = tmp_path_factory.mktemp("unbroken")
        return launching.start(folder, "--worker_num=2", "--snapshot_every=1000", JOB, *options).wait()

    return functools.cache(lambda *options: run(*options).assert_finished())


@pytest.fixture
def recover(launch, unbroken):
    def run_through(options, *faults):
        run = launch("--worker_num=2", "--snapshot_every=1000", JOB, *options, faults=faults).assert_finished()
        assert len(results := results_in(run.folder, "stand_in")) == 2
        assert results == results_in(unbroken(*options).folder, "stand_in")
        return run

    return run_through


def counts_of(run, steps):
    counts = [entry for entry in run.traced("counts") if entry["step"] in steps]
    assert len(counts) == 2 * len(steps)
    return counts


def copies_of(run, but=()):
    copies = (copy for counts in run.traced("counts") for copy in counts["copies"])
    return [copy for copy in copies if not any(name in copy[2] for name in but)]


@pytest.mark.parametrize(
    ("options", "copies", "stalls"),
    [
        ("block outside", 1, 1),
        pytest.param("ddp", 1, 1, marks=long),
        pytest.param("sharded", 1, 1, marks=long),
        pytest.param("zero", 1, 2, marks=long),  # the second wait is for the collectives of its update
        pytest.param("found_scaler", 2, 2, marks=long),
        pytest.param("tail found_scaler", 2, 2, marks=long),
    ],
)
def test_a_step_has_one_small_pinned_copy_unless_its_update_changes_the_ranks_own_state(
    unbroken, options, copies, stalls
):
    run = unbroken(*options.split())
    for counts in counts_of(run, STEADY):
        assert (len(counts["copies"]), counts["stalls"], counts["device_syncs"]) == (copies, stalls, 0), counts
        assert all(is_pinned and size < SMALL_BYTES for size, is_pinned, _ in counts["copies"])
    # Audits, undo copies, the set-up and the loop's end move no shared state. The large buffers are the rank's own.
    others = copies_of(run, but=["between_steps.py:_snapshot", "large_buffers.py:_copy"])
    assert any("between_steps.py:_audit" in callers for _, _, callers in others)
    assert all(is_pinned or callers.startswith("ddp.py") for _, is_pinned, callers in others)  # its order, once
    assert all(size < (SMALL_BYTES if "device_reads.py" in callers else 8192) for size, _, callers in others)
    assert not [callers for _, _, callers in others if "initial_state.py" in callers]


@long
@pytest.mark.parametrize("options", [pytest.param("block outside", marks=pytest.mark.ci), "ddp", "tail found_scaler"])
def test_a_kill_and_faults_in_the_process_lose_no_step(recover, options):
    faults = [("exit", 1, "forward", 5), ("communication", 0, "backward", 7), ("sticky", 1, "backward", 10)]
    run = recover(options.split(), *faults)
    assert run.recoveries() == [("replica", 5), ("own", 7), ("replica", 10)]
    assert [event["exact"] for event in run.events("recovered")] == [True] * 3


@long
@pytest.mark.parametrize("option", ["sharded", "zero"])
def test_a_sharded_job_goes_on_after_a_fault_and_goes_back_after_a_kill(recover, option):
    run = recover([option], ("communication", 0, "backward", 5), ("exit", 1, "forward", 7))
    assert run.recoveries() == [("own", 5), ("snapshot", 0)]


@long
@pytest.mark.parametrize("options", ["tail", "tail full"])
def test_an_update_is_undone_from_a_copy_on_the_device_or_else_on_the_host(recover, options):
    run = recover(options.split(), ("exit", 1, "update", 6))
    assert run.recoveries() == [("replica", 6)]
    assert any("begin_update" in callers and not pinned for _, pinned, callers in copies_of(run)) == ("full" in options)


@long
def test_a_rank_that_has_run_out_of_memory_keeps_its_copies_on_the_host(recover):
    run = recover(["tail"], ("memory", 1, "backward", 6))
    assert run.recoveries() == [("own", 6)]
    for counts in run.traced("counts"):
        fetched = any("begin_update" in callers and not pinned for _, pinned, callers in counts["copies"])
        assert fetched == (counts["rank"] == 1 and 6 <= counts["step"] <= 11)


@long
@pytest.mark.parametrize(("step", "resumed"), [(7, 6), (8, 8)])
def test_no_recovery_resumes_where_an_uncounted_write_was_missed(recover, step, resumed):
    """The update of step 6 is the first to write to a buffer through `.data`. So small a job has an undo copy."""
    run = recover(["late_write"], ("exit", 1, "forward", step))
    assert run.recoveries() == [("replica", resumed)]
