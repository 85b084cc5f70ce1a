"""What a job says about the time that its save on a signal would take."""

import signal

import pytest

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.job.grace_check import GraceCheck


def said(check, seconds, step=5.0, slot=0, **fields):
    estimate = {"bytes": 105 * 10**9, "grace_seconds": 30, "signal": signal.SIGTERM, **fields}
    check.note_estimate(slot, pb.SaveEstimate(seconds=seconds, **estimate))
    notice = check.check(step)
    assert check.check(step) is None
    return notice.sentence if notice else ""


@pytest.mark.parametrize(
    ("scheduler", "named", "left_out"),
    [
        ("SLURM", ["--signal=TERM@250", "KillWait=250", "GraceTime=250"], "Kubernetes"),
        ("KUBERNETES", ["terminationGracePeriodSeconds: 250"], "Slurm"),
        ("UNKNOWN", ["--signal=TERM@250", "terminationGracePeriodSeconds: 250"], "after all"),
    ],
)
def test_a_save_that_would_be_late_names_what_to_set(scheduler, named, left_out):
    sentence = said(GraceCheck(), 110, scheduler=scheduler)
    assert sentence.startswith("warning: a save on SIGTERM would take about 1 min 55 s (by an estimate, for 105.0 GB")
    assert all(setting in sentence for setting in ["--shutdown_timeout=230,", *named]) and left_out not in sentence
    assert "warning" not in said(GraceCheck(), 110, grace_seconds=230, scheduler=scheduler)


def test_a_step_counts_only_for_as_long_as_a_stop_waits_for_it():
    assert not said(GraceCheck(), 10, step=600) and not said(GraceCheck(), 20, step=1)
    assert "--shutdown_timeout=60," in said(GraceCheck(), 20, step=600)


def test_it_speaks_again_only_when_its_advice_no_longer_holds():
    check = GraceCheck()
    assert said(check, 40) and not said(check, 50, slot=1) and not said(check, 5, measured=True)
    assert "--shutdown_timeout=210," in said(check, 100, slot=1, measured=True)
    assert "are enough after all" in said(check, 6, slot=1, measured=True)
    assert not said(check, 7, slot=1, measured=True)


def test_a_long_timeout_is_no_promise_of_the_schedulers():
    check = GraceCheck()
    settings = {"grace_seconds": 280, "signal": signal.SIGUSR1, "scheduler": "SLURM"}
    assert not said(check, 10, **settings)
    sentence = said(check, 110, **settings)
    assert "warning" not in sentence and "--signal=USR1@250" in sentence and "KillWait=250" in sentence
    assert not said(check, 120, **settings) and "warning" in said(check, 250, **settings)
