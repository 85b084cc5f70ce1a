"""Many kills from outside, at moments that the job does not choose."""

import os
import random
import signal
import statistics
import time
from collections import Counter

import pytest
from launching import JOBS, results_in, torchrun, wait_for

JOB = JOBS / "endurance.py"


def finish_and_compare(run, folder):
    (run.folder / "stop").touch()
    run.wait().assert_finished()
    torchrun(folder, 4, JOB, run.traced("end")[0]["steps"])
    assert len(results_in(folder, "endurance")) == 4
    assert results_in(run.folder, "endurance") == results_in(folder, "endurance")
    assert max(Counter((entry["rank"], entry["step"]) for entry in run.traced("update")).values()) == 1


def wait_for_progress(run, recoveries):
    def running(condition):
        assert run.process.poll() is None, run.console[-4000:]
        return condition

    wait_for(lambda: running(len(run.events("recovered")) >= recoveries))
    updates = len(run.traced("update"))
    wait_for(lambda: running(len(run.traced("update")) >= updates + 8))


@pytest.mark.long
@pytest.mark.parametrize("stays", ["stays", ""], ids=["in its loop", "entered again"])
def test_over_40_recoveries_a_survivor_does_not_grow(start, tmp_path, stays):
    """The job also talks over a socket of its own at every step."""
    run = start("--worker_num=4", JOB, TEST_STAYS=stays)
    chance = random.Random(0)
    victims = [chance.choice((0, 2, 3)) for _ in range(40)]
    for done, victim in enumerate(victims):
        wait_for_progress(run, done)
        time.sleep(chance.uniform(0, 0.05))  # picks the moment; it waits for nothing
        os.kill(run.pids()[victim], signal.SIGKILL)
    wait_for_progress(run, len(victims))
    finish_and_compare(run, tmp_path)
    assert run.blamed() == [("exit", victim) for victim in victims]
    assert run.started()[4:] == victims
    usage = [entry for entry in run.traced("usage") if entry["rank"] == 1]
    assert len(usage) == 41
    # The monitor thread opens a file now and then, so single readings may be one too high.
    # Each snapshot slot that a worker has mapped holds a descriptor, and the first readings come before that.
    for resource, allowed in (("fds", 3), ("threads", 0)):
        assert min(entry[resource] for entry in usage[-5:]) - min(entry[resource] for entry in usage[:5]) <= allowed
    print([entry["MiB"] for entry in usage])


@pytest.mark.kills
@pytest.mark.timeout(3600)
def test_200_kills_at_random_moments(start, tmp_path):
    """One kill in four is followed by another, some way into its recovery."""
    seed = int(os.environ.get("SEED", random.randrange(10**6)))
    print(f"\nSEED={seed}")
    saving = ["--snapshot_every=1", "--checkpoint_every=20", "--checkpoint_dir=saved"]
    run = start("--worker_num=4", *saving, JOB, TEST_STAYS="stays")
    chance = random.Random(seed)
    victims = []
    while len(victims) < 200:
        wait_for(lambda: len(run.events("worker_started")) >= 4 + len(victims))
        wait_for_progress(run, 0)
        pids = run.pids()
        for victim in chance.sample(range(4), 2 if len(victims) % 5 == 3 else 1):
            time.sleep(chance.uniform(0, 0.12))
            os.kill(pids[victim], signal.SIGKILL)
            victims.append(victim)
    wait_for(lambda: len(run.events("worker_started")) >= 4 + len(victims))
    wait_for_progress(run, 0)
    finish_and_compare(run, tmp_path)
    seconds = sorted(event["seconds"] for event in run.events("recovered"))
    print(f"{len(seconds)} recoveries: median {statistics.median(seconds):.2f} s, longest {seconds[-1]:.2f} s")
    assert Counter(run.blamed()) == Counter(("exit", victim) for victim in victims)
    # A rank that waited for a timeout would have been replaced too, with a warning.
    assert Counter(run.started()[4:]) == Counter(victims)
    assert run.warnings() == []
    last = run.traced("end")[0]["steps"]
    assert sorted({*run.saved_steps()}) == [*range(20, last, 20), last]
    assert all(line.startswith("rankguard: ") for line in run.console.splitlines())
