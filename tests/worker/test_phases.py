"""The table of a rank's phases, and the scripts that take its rarer paths."""

import contextlib
import math

import pytest

import rankguard
from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage
from rankguard.worker.phases import INITIAL, RULES, TRANSITIONS, OnStop, Phase, PhaseMachine, Trigger

TO_SETUP = (Trigger.FORM_GROUP, Trigger.DONE, Trigger.DONE)
TO_UPDATE = (*TO_SETUP, Trigger.VOTE, Trigger.PASS, Trigger.DONE)


def machine_after(*triggers):
    page = StatusPage()
    phases = PhaseMachine(page)
    for trigger in triggers:
        phases.fire(trigger)
    return phases, page


def test_every_phase_can_be_reached_and_has_rules():
    reached = {INITIAL}
    for _ in Phase:
        reached |= {after for (before, _), after in TRANSITIONS.items() if before in reached}
    assert reached == set(Phase) == set(RULES)
    assert {trigger for _, trigger in TRANSITIONS} == set(Trigger)


def test_a_transition_that_is_not_in_the_table_is_an_error():
    phases, _ = machine_after(*TO_UPDATE)
    with pytest.raises(RuntimeError, match="phase UPDATE cannot take the trigger VOTE"):
        phases.fire(Trigger.VOTE)
    assert phases.current is Phase.UPDATE


def test_a_failed_update_leaves_the_state_half_written_until_the_rank_has_cleaned():
    phases, page = machine_after(*TO_UPDATE, Trigger.FAIL)
    assert (phases.state_is_whole, page.phase) == (False, pb.UPDATE)
    phases.fire(Trigger.DONE)
    assert (phases.state_is_whole, page.phase) == (False, pb.RECOVERY)


def test_code_that_runs_once_is_interrupted_late_but_never_in_an_update():
    phases, _ = machine_after(*TO_SETUP)
    with phases.running_once():
        assert phases.on_stop is OnStop.INTERRUPT_LATE
    assert phases.on_stop is OnStop.INTERRUPT
    phases, _ = machine_after(*TO_UPDATE)
    with phases.running_once():
        assert phases.on_stop is OnStop.WAIT_FOR_UPDATE


def fail():
    raise KeyError


def break_in_a_step(job):
    for _ in job.steps(2):
        break


def break_after_the_update(job):
    for _ in job.steps(2):
        with job.update():
            pass
        break


def catch_a_bad_value_in_the_step(job):
    for _ in job.steps(2):
        with contextlib.suppress(rankguard.ResultError), job.update(math.nan):
            pass


def catch_a_bad_value_outside_the_loop(job):
    with contextlib.suppress(rankguard.ResultError):
        for _ in job.steps(2):
            with job.update(math.nan):
                pass


def catch_an_error_of_the_loader(job):
    with contextlib.suppress(KeyError):
        list(job.batches(fail() for _ in range(2)))


def catch_an_error_of_periodic_work(job):
    job.every(fail, when=lambda done: done == 1)
    with contextlib.suppress(KeyError):
        list(job.steps(2))


@pytest.mark.parametrize("later_steps", [None, 3])
@pytest.mark.parametrize(
    "leave",
    [
        break_in_a_step,
        break_after_the_update,
        catch_a_bad_value_in_the_step,
        catch_a_bad_value_outside_the_loop,
        catch_an_error_of_the_loader,
        catch_an_error_of_periodic_work,
    ],
)
def test_a_script_goes_on_however_it_has_left_a_loop(leave, later_steps):
    @rankguard.resilient(framework="numpy")
    def train(job):
        leave(job)
        return later_steps and len(list(job.steps(later_steps)))

    assert train() == later_steps
