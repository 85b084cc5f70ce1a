"""On CPUs a JAX rank keeps its backend through a recovery, and with job.attempt() it stays in its loop."""

from collections import Counter

import pytest
from launching import JOBS, results_in, wait_for

pytestmark = pytest.mark.jax
JOB = JOBS / "jax_in_loop.py"
FAULTS = [("exit", 0, "top", 3), ("communication", 2, "vote", 5), ("device", 3, "vote", 7), ("exit", 1, "update", 9)]


@pytest.fixture
def adapter():
    return "jax"


@pytest.fixture
def train_in_loop(launch, reference, job):
    def run_recipe(name, *faults, flags=(), **variables):
        run = launch("--worker_num=4", *flags, JOB, "jax_protected", name, faults=faults, **variables).assert_finished()
        assert run.blamed() == [fault[:2] for fault in faults]
        assert results_in(run.folder, name) == reference(name) != [], run.console[-6000:]
        return run

    return run_recipe


def entered_again(run):
    """The rank of each call of the function that was not its process's first."""
    calls = Counter((entry["rank"], entry["pid"]) for entry in run.traced("entered"))
    assert calls
    return sorted(rank for (rank, _), count in calls.items() for _ in range(count - 1))


@pytest.mark.ci
def test_faults_at_every_point(train_in_loop):
    faults = [
        *(("exit", 0, "top", 3), ("exit", 1, "load", 5), ("user", 2, "forward", 8), ("device", 0, "backward", 11)),
        *(("exit", 2, "vote", 15), ("communication", 1, "update", 18), ("exit", 0, "tail", 22)),
        *(("exit", 1, "every", 24), ("user", 0, "every_update", 32)),
    ]
    run = train_in_loop("standard", *faults)
    assert (entered_again(run), run.warnings()) == ([], [])
    assert {event["steps_lost"] for event in run.events("recovered")} == {0}


@pytest.mark.parametrize("name", ["nnx_objects", "nnx_unnamed_optimizer"])
def test_nnx_objects_that_the_step_changes_in_place(train_in_loop, name):
    run = train_in_loop(name, *FAULTS[:2], ("exit", 2, "vote", 6), *FAULTS[2:])
    assert (entered_again(run), run.warnings()) == ([], [])
    assert {event["steps_lost"] for event in run.events("recovered")} == {0}


def test_a_healthy_rank_lowers_no_more_programs_than_with_no_fault(train_in_loop):
    def lowered(run):
        return sum(entry["rank"] == 3 for entry in run.traced("lowered"))

    assert lowered(train_in_loop("replicated", *FAULTS[:2], FAULTS[3])) == lowered(train_in_loop("replicated")) > 0


@pytest.mark.parametrize("name", ["grid", "sharded", "donating", "trace_with_devices"])
def test_layouts(train_in_loop, name):
    variables = {"JAX_NUM_CPU_DEVICES": "2"} if name == "grid" else {}
    run = train_in_loop(name, *FAULTS, flags=["--snapshot_every=2"], **variables)
    assert entered_again(run) == []


def test_errors_that_leave_dispatched_work_behind(train_in_loop):
    run = train_in_loop("standard", *[("device", step % 4, "backward", step) for step in range(2, 40)])
    assert (entered_again(run), run.started(), run.warnings()) == ([], [0, 1, 2, 3], [])


def test_the_block_changes_nothing_where_processes_are_replaced(train_in_loop):
    run = train_in_loop("sharded", *FAULTS[:2], flags=["--snapshot_every=1"], RANKGUARD_JAX_RECOVERY="replace")
    assert (sorted(run.started()), run.warnings()) == (sorted([0, 1, 2, 3] * 3), [])


def test_found_state_and_a_set_up_that_puts_arrays_on_all_ranks(launch):
    faults = [("exit", 1, "top", 3), ("user", 0, "before", 7), ("exit", 0, "block", 11)]
    clean = launch("--worker_num=2", JOBS / "unnamed_jax.py").assert_finished()
    run = launch("--worker_num=2", JOB, "unnamed_jax", faults=faults).assert_finished()
    assert run.blamed() == [fault[:2] for fault in faults]
    assert results_in(run.folder, "unnamed") == results_in(clean.folder, "unnamed") != []
    assert "resilient function again" not in run.console


COUNTING = """
    import pathlib, time
    import jax, jax.numpy as jnp, numpy as np, rankguard
    from jax.experimental import multihost_utils

    @rankguard.resilient(framework="jax")
    def train(job):
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
        print("set up")
        first = {first}
        state = job.protect(total=0)
        ones = jax.jit(lambda: jnp.ones(2, int), out_shardings=rows)
        add = jax.jit(lambda batch: (2 * batch, batch.sum()), donate_argnums={donated})

        class Batches:
            def __iter__(self):
                return (ones() for _ in range(6))

        for step, batch in job.batches(Batches()):
            with job.attempt():
                while step == 3 and {waits} and not pathlib.Path("go").exists():
                    time.sleep(0.005)
                _, total = add(batch)
                with job.update(total):
                    state.total += first + int(total)
        print("total", state.total, "on", jax.process_index())

    train()
"""


@pytest.mark.parametrize(
    ("first", "donated", "reason"),
    [
        ("int(multihost_utils.broadcast_one_to_all(np.int32(5 + job.rank)))", (), "could not set up alone"),
        ("jax._src.distributed.global_state.client.wait_at_barrier('set up', 10**8) or 5", (), "coordination service"),
        ("5", 0, "the step's batches cannot be given again"),
    ],
    ids=["a collective in the set-up", "the coordination service", "a donated batch"],
)
def test_a_healthy_rank_that_cannot_stay_enters_again(launch, script, first, donated, reason):
    path = script(COUNTING.format(first=first, donated=donated, waits=False))
    run = launch("--worker_num=2", "--inject=exit:1:3", path).assert_finished()
    assert (run.blamed(), run.recoveries()) == ([("exit", 1)], [("replica", 3)])
    assert reason in run.console
    assert (run.log(0).count("set up"), run.log(0).count("total 42")) == (2, 1)


def test_a_standby_waits_at_its_first_device_and_joins_as_the_rank_that_it_gets(start, script):
    run = start("--worker_num=2", "--inject=exit:1:4", script(COUNTING.format(first=5, donated=(), waits=True)))
    log = run.folder / "logs/scheduler.log"
    wait_for(lambda: log.exists() and "waits for a rank: the script needs a device" in log.read_text())
    (run.folder / "go").touch()
    run.wait().assert_finished()
    assert (run.blamed(), run.log(0).count("set up")) == ([("exit", 1)], 1)
    assert "total 42 on 1" in run.log(1)
