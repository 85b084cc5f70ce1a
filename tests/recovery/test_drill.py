"""`rankguard drill`, and the soak that is made of it."""

import contextlib
import os
import random
import re
import statistics
from collections import Counter
from functools import partial

import psutil
import pytest
from launching import JOBS, alive, json_lines, wait_for

from rankguard.cli.drill.fault_plan import plan_faults, room_for
from rankguard.cli.main import main
from rankguard.faults.drill_faults import REPORTED_AS

JOB = JOBS / "drilled.py"
QUICK = "kill,segfault,device,link,nan"


def table_of(run):
    """Each row's fault, rank, moment, culprit and source."""
    row = r"^(\w+) +(\d+) +\d+  (.+?) +rank (\d+), \w+ +(\w+) +[\d.]+ s +\d+$"
    return re.findall(row, run.console, re.MULTILINE)


def test_a_sound_job_gets_through_every_kind(launch):
    run = launch("--worker_num=3", "--hang_timeout=1", "--seed=3", "--no_preload", JOB, 60, verb="drill")
    rows = table_of(run.assert_finished())
    assert "The bits are the same through 12 faults, after each of 60 steps: weights, speed, seen." in run.console
    assert {kind for kind, *_ in rows} == set(REPORTED_AS)
    assert all(rank == culprit for _, rank, _, culprit, _ in rows)
    assert sum(moment.startswith("recovery") for _, _, moment, *_ in rows) == 2
    assert [source for kind, *_, source in rows if kind == "flip"] == ["snapshot"]


@pytest.mark.long
def test_state_that_the_script_has_not_named(launch):
    run = launch("--worker_num=2", "--kinds=link", "--faults=1", "--seed=1", JOB, 40, "unnamed", verb="drill")
    assert "The bits are the same through 1 fault" in run.assert_finished().console


@pytest.mark.long
def test_state_that_is_wrongly_ignored(launch):
    run = launch("--worker_num=2", "--kinds=link", "--faults=1", "--seed=1", JOB, 40, "ignored", verb="drill")
    step = re.search(r"^link +\d +(\d+)", run.console, re.MULTILINE)[1]
    assert (run.code, int(step) > 2) == (1, True)
    assert f"The bits DIFFER: first after step {step}, in 'weights' on ranks 0, 1." in run.console
    assert "NOT PROTECTED" in run.console


def test_a_script_that_sets_its_learning_rate_from_the_step(launch):
    flags = ["--worker_num=2", "--kinds=kill,link,nan", "--faults=3", "--seed=1"]
    run = launch(*flags, JOBS / "set_rate.py", 14, verb="drill")
    assert len(table_of(run.assert_finished())) == 3
    assert "The bits are the same through 3 faults" in run.console


@pytest.mark.long
def test_a_learning_rate_that_decays_outside_the_update_is_protected(launch):
    run = launch("--worker_num=2", "--kinds=link", "--faults=1", JOBS / "audited.py", "decay", verb="drill")
    assert "The bits are the same through 1 fault" in run.assert_finished().console


@pytest.mark.long
def test_a_script_that_is_not_deterministic(launch):
    run = launch("--kinds=nan", JOB, 12, "unseeded", verb="drill")
    assert run.code == 1
    assert "NOT DETERMINISTIC: with no fault at all, two runs differ after step 2, in 'weights'" in run.console
    assert "has not seeded: numpy." in run.console


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([JOB, 9, "failing"], 1, "The job fails with no fault."),
        ([JOB, 9, "refused"], 1, "The job fails with no fault.\nThe last fault: job.protect()"),
        (["--faults=5", JOB, 9], 2, "the job has 9 steps, and needs 18 for --faults=5"),
        (["--worker_num=2", "--kinds=flip", JOB, 9], 2, "flip cannot be injected: no weights have the 3 replicas"),
        (["true"], 2, "runs no loop of a resilient function"),
    ],
)
def test_jobs_that_cannot_be_drilled(launch, words, code, message):
    run = launch(*words, verb="drill")
    assert run.code == code
    assert message in run.console


@pytest.mark.long
def test_the_users_checkpoints_are_left_alone_and_modes_that_are_off_are_left_out(launch):
    run = launch("--worker_num=2", "--checkpoint_dir=mine", JOB, 12, verb="drill", RANKGUARD_MODES="HCCE:1")
    assert [kind for kind, *_ in table_of(run.assert_finished())] == ["link"] * 3
    assert "kill is left out: mode ARF is off." in run.console
    assert not (run.folder / "mine").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--inject=exit:0:1", "takes no --inject"),
        ("--kinds=kil", "is not a list of kill"),
        ("--faults=0", "--faults=0"),
    ],
)
def test_refusals(flag, message, capsys, tmp_path):
    assert main(["drill", f"--log_dir={tmp_path}", flag, str(JOB)]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("steps", [6, 7, 40, 1000])
def test_a_plan_follows_from_its_seed_and_fits_the_job(steps, ranks):
    count = room_for(steps)
    plan = plan_faults(5, count, list(REPORTED_AS), ranks, steps, 0.1)
    assert (
        plan
        == plan_faults(5, count, list(REPORTED_AS), ranks, steps, 0.1)
        != plan_faults(6, count, list(REPORTED_AS), ranks, steps, 0.1)
    )
    assert (len(plan), len({fault.kind for fault in plan})) == (count, min(count, len(REPORTED_AS)))
    assert all(0 < fault.step < steps - 2 and fault.rank < ranks for fault in plan)


@pytest.mark.jax
def test_a_jax_job_with_a_typed_key(launch):
    run = launch("--worker_num=3", "--kinds=nan,flip", "--faults=2", JOBS / "soak_jax.py", "jax", 20, verb="drill")
    assert len(table_of(run.assert_finished())) == 2


def lasting_usage(run):
    """The descriptors and memory of the launcher's processes that last as long as a job."""
    with contextlib.suppress(psutil.Error):
        lasting = [
            p for p in run.descendants() if re.search(r"-m rankguard(\.supervisor)? ", " ".join(p.cmdline()) + " ")
        ]
        return sum(p.num_fds() for p in lasting), sum(p.memory_info().rss for p in lasting)


@pytest.mark.soak
@pytest.mark.timeout(7200)
@pytest.mark.parametrize(("layout", "faults"), [("ddp", 500), ("fsdp", 350), ("jax", 150)])
def test_a_thousand_faults(start, layout, faults):
    """A stall costs its timeout, so the quick kinds come more often. Shards have no replicas to outvote a flip."""
    seed = int(os.environ.get("SEED", random.randrange(10**6)))
    flips = [] if layout == "fsdp" else ["flip"] * 3
    kinds = ",".join([QUICK] * 5 + ["freeze,hang,gil"] + flips)
    flags = ["--worker_num=4", f"--seed={seed}", f"--faults={faults}", f"--kinds={kinds}", "--snapshot_every=10"]
    script = JOBS / ("soak_jax.py" if layout == "jax" else "soak_torch.py")
    run = start(*flags, script, layout, 6 * faults, verb="drill")
    usage = []
    seen = set()

    def has_come_to(fault):
        return any(run.folder.glob(f"logs/*/faults/injected_{fault}.json")) or run.process.poll() is not None

    for count in range(10, faults, 10):
        wait_for(partial(has_come_to, count), 600)
        usage += filter(None, [lasting_usage(run)])
        with contextlib.suppress(psutil.Error):
            seen.update(run.descendants())
    rows = table_of(run.wait(600).assert_finished())
    assert len(rows) == faults
    (events,) = map(json_lines, run.folder.glob("logs/*/faults/events.jsonl"))
    pids = [event["pid"] for event in events if event["event"] == "worker_started"]
    assert not alive(seen)
    seconds = [event["seconds"] for event in events if event["event"] == "recovered"]
    (early_fds, early_bytes), (late_fds, late_bytes) = (
        map(min, zip(*part, strict=True)) for part in (usage[:5], usage[-5:])
    )
    print(f"\n{layout}, SEED={seed}: {dict(Counter(kind for kind, *_ in rows))}; {len(pids)} processes")
    print(f"  {sum('recovery' in row[2] for row in rows)} in recoveries; median {statistics.median(seconds):.2f} s")
    print(f"  launcher: {early_fds} -> {late_fds} descriptors, {early_bytes >> 20} -> {late_bytes >> 20} MiB")
    assert late_fds <= early_fds + 4
    assert late_bytes <= early_bytes + (4 << 20)
