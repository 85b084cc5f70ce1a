"""Small scripts under the launcher: mistakes that must end the job clearly, and promises beside the bits."""

import textwrap

import launching
import pytest
from launching import JOBS

HEAD = f"""
import os, sys, time, weakref
sys.path.append({str(JOBS)!r})
import torch, torch.distributed as dist, rankguard
import faults
from faults import at, trace
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

outside = []

def step(job, model, optimizer):
    model(torch.ones(2)).sum().backward()
    with job.update():
        optimizer.step()
        optimizer.zero_grad()

@rankguard.resilient
def train(job):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())
    job.protect(model=model, optimizer=optimizer)
"""


@pytest.fixture
def run_body(launch, script):
    def run(body, *flags, **settings):
        source = HEAD + textwrap.indent(textwrap.dedent(body), "    ") + "\ntrain()\n"
        return launch("--worker_num=3", *flags, script(source), **settings)

    return run


MISTAKES = {
    "an item that cannot be protected": ("job.protect(log=sys.stdout)", "cannot protect 'log'"),
    "a model that drifts apart": (
        """
        torch.manual_seed(0)
        state = job.protect(head=torch.nn.Linear(2, 2))
        for _ in job.steps(9):
            with job.update():
                state.head.bias.data += job.rank == 2
        """,
        "cannot protect 'head': on rank 2 it differs from rank 0's at step 1",
    ),
    "a skip before the backward pass": (
        """
        for number in job.steps(9):
            if (job.rank, number) == (1, 4):
                continue
            step(job, model, optimizer)
        """,
        "only some ranks skipped a step: rank 1 skipped step 4; ranks 0, 2 went on with step 4",
    ),
    "a skip at the vote": (
        """
        for number in job.steps(9):
            if (job.rank, number) != (2, 4):
                with job.update():
                    pass
        """,
        "only some ranks skipped a step: rank 2 skipped step 4; ranks 0, 1 reached job.update() in step 4",
    ),
    "work on one rank only": (
        """
        if job.rank == 0:
            job.every(print, steps=2)
        for _ in job.steps(9):
            step(job, model, optimizer)
        """,
        "different numbers of job.every() calls: rank 0 with 1; ranks 1, 2 with 0",
    ),
    "a collective in one rank's work": (
        """
        job.every(lambda: job.rank or dist.barrier(), steps=2)
        for _ in job.steps(9):
            step(job, model, optimizer)
        """,
        "only rank 0 ran a collective in job.every work after 2 steps",
    ),
    "loaders of different lengths": (
        "for _ in job.batches(DataLoader(range(5 if job.rank == 1 else 7))): step(job, model, optimizer)",
        "different numbers of batches or steps: rank 1 with 5; ranks 0, 2 with 7",
    ),
    "streams of different lengths": (
        "for _ in job.batches(iter(range(5 if job.rank == 1 else 7))): step(job, model, optimizer)",
        "different numbers of batches: rank 1 ran out of batches after 5 steps; ranks 0, 2 went on with step 5",
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gets_one_message_and_no_retry(run_body, mistake):
    body, message = MISTAKES[mistake]
    run = run_body(body)
    assert (run.code, len(run.events("fault")), len(run.started()), run.events("recovered")) == (1, 1, 3, [])
    assert run.console.count(message) == run.verdict.count(message) == 1
    assert "Traceback" not in run.console


def test_a_bug_gets_one_retry_and_ends_with_the_scripts_traceback(run_body):
    run = run_body("""
        for number in job.steps(9):
            {}["label"] if (job.rank, number) == (2, 3) else step(job, model, optimizer)
    """)
    assert (run.code, run.blamed(), len(run.events("recovered"))) == (1, [("user", 2)] * 2, 1)
    for words in ('{}["label"]', "KeyError: 'label'", "rank 2", "step 3", "logs/worker_2.log"):
        assert words in run.verdict
    assert "rankguard/worker" not in run.console


def test_a_fault_whose_mode_is_off_ends_the_job(run_body):
    body = "for _ in job.steps(9): step(job, model, optimizer)"
    run = run_body(body, "--inject=link:0:2,memory:1:3,result:2:4,kill:1:5", MS_ENABLE_TFT="{HCCE:1, TRE:1}")
    assert run.blamed() == [("communication", 0), ("memory", 1), ("result", 2), ("exit", 1)]
    assert (run.code, len(run.events("recovered"))) == (1, 3)
    assert "fault modes: HCCE, TRE (from MS_ENABLE_TFT)" in run.console
    assert "needs mode ARF" in run.verdict


@pytest.mark.long
def test_the_failed_attempts_tensors_are_freed_before_the_next(run_body):
    body = """
        trace("entry", alive=sum(reference() is not None for reference in outside[1::2]))
        for number in job.steps(4):
            activations = torch.ones(100)
            outside.extend([job, weakref.ref(activations), job, weakref.ref(model)])
            try:
                at("top", number)
            except Exception as error:
                stored = error  # makes a cycle through this frame
                raise
            step(job, model, optimizer)
    """
    run = run_body(body, faults=[("memory", 1, "top", 2)]).assert_finished()
    assert [entry["alive"] for entry in run.traced("entry")] == [0] * 6


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 2])
def test_a_recovery_late_in_the_epoch_loads_no_earlier_batches(run_body, workers):
    body = f"""
        loader = DataLoader(range(203), shuffle=True, num_workers={workers}, collate_fn=lambda _: trace("load"))
        for number, _ in job.batches(loader):
            at("top", number)
            step(job, model, optimizer)
    """
    run = run_body(body, faults=[("exit", 1, "top", 195)]).assert_finished()
    assert 0 < len(run.traced("load")) - 3 * 203 <= 3 * (1 + 3 * workers)


@pytest.mark.long
def test_broken_rules_are_warned_of_once_and_by_name(run_body):
    run = run_body("""
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        job.protect(schedule=schedule, mine=job.rank)
        for number, _ in job.batches(DataLoader(range(9))):
            step(job, model, optimizer)
            schedule.step()
            torch.rand(1)
            if number == 5:
                break
    """).assert_finished()
    expected = ["'mine' differs"]
    assert [sum(words in warning for warning in run.warnings()) for words in expected] == [1] * 1
    assert len(run.warnings()) == 1


@pytest.mark.long
def test_an_overrun_is_blamed_on_the_rank_that_the_others_wait_for(run_body):
    body = """
        job.every(lambda: (at("every"), dist.barrier(), trace("validated")), steps=3, timeout=2)
        for _ in job.steps(4):
            step(job, model, optimizer)
    """
    run = run_body(body, faults=[("sleep", 2, "every", None)]).assert_finished()
    assert run.blamed() == [("hang", 2)]
    assert len(run.traced("validated")) == 3
    assert "threading.Event().wait()" in (run.folder / "logs/worker_2.log").read_text()


@pytest.mark.long
def test_a_fresh_interpreter_replaces_a_rank_too(run_body):
    body = """
        for _ in job.steps(4):
            step(job, model, optimizer)
        dist.destroy_process_group()
        sys.exit(0)
    """
    run = run_body(body, "--no_preload", "--worker_num=2", "--inject=exit:0:2", "--inject=exit:1:99").assert_finished()
    assert [(event["step"], event["source"]) for event in run.events("recovered")] == [(2, "replica")]
    assert run.warnings() == ["--inject exit:1:99 never occurred: no such step ran"]


@pytest.mark.long
def test_a_rank_may_work_on_after_all_have_left_a_step_with_break(run_body):
    run = run_body("""
        for number in job.steps(9):
            if number == 3:
                break
            step(job, model, optimizer)
        if job.rank == 0:
            time.sleep(4)  # saving, say: longer than the controller takes to confirm a deadlock
    """)
    assert (run.code, run.blamed()) == (0, [])


@pytest.mark.long
def test_a_survivor_whose_native_call_fails_late_keeps_its_process(run_body):
    """The interrupt is pending when the call raises, and must not reach the recovery loop itself."""
    body = """
        import ctypes
        for number in job.steps(3):
            if (job.generation, number) == (0, 1):
                if job.rank == 1:
                    trace("busy")
                    system = ctypes.CDLL(None).system
                    system.errcheck = divmod  # raises, with no Python frame in between
                    system(b"sleep 3")
                while not (faults.OUT / "trace.jsonl").exists():
                    time.sleep(0.01)
                at("top")
            step(job, model, optimizer)
    """
    run = run_body(body, faults=[("exit", 2, "top", None)]).assert_finished()
    assert (run.blamed(), run.started()[3:]) == ([("exit", 2)], [2])


@pytest.mark.long
@pytest.mark.parametrize("dead", [0, 2])
def test_a_rank_dies_while_the_group_forms(run_body, dead):
    """The others come late, so they call a store that is gone, or wait in one for a peer that is."""
    body = """
        def late_store(*args, store=dist.TCPStore, **options):
            dist.TCPStore = store
            at("store")
            while not (faults.OUT / "injected_0").exists():
                time.sleep(0.001)
            return store(*args, **options)

        if job.generation == 0:
            dist.TCPStore = late_store
        for _ in job.steps(4):
            step(job, model, optimizer)
    """
    run = run_body(body, "--inject=link:1:2", faults=[("exit", dead, "store", None)]).assert_finished()
    assert (run.blamed(), run.started()[3:]) == ([("communication", 1), ("exit", dead)], [dead])
    assert all(line.startswith("rankguard: ") for line in run.console.splitlines())


@pytest.mark.long
def test_each_attempt_may_register_an_exit_handler_that_destroys_the_group(tmp_path, script):
    source = f"""
        import atexit, sys
        sys.path.append({str(JOBS)!r})
        import faults, rankguard, torch.distributed as dist

        @rankguard.resilient
        def train(job):
            dist.init_process_group("gloo")
            atexit.register(dist.destroy_process_group)
            for step in job.steps(3):
                faults.at("top", step)

        train()
    """
    faults = [("user", 1, "top", 1)]
    run = launching.start(tmp_path / "run", "--worker_num=2", script(source), faults=faults).wait().assert_finished()
    assert "atexit" not in run.log(0) + run.log(1)
