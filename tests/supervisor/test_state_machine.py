"""The shape of the job's transition table. test_scenarios.py checks that each of its rows is used."""

import pytest

from rankguard.supervisor.job.state_machine import (
    INITIAL,
    TRANSITIONS,
    IllegalTransition,
    JobState,
    JobStateMachine,
    JobTrigger,
)


def reachable_from(start):
    found = {start}
    while more := {after for (before, _), after in TRANSITIONS.items() if before in found} - found:
        found |= more
    return found


def test_every_state_is_reachable():
    assert reachable_from(INITIAL) == set(JobState)


def test_the_job_can_end_from_every_state_and_then_stays_ended():
    assert [state for state in JobState if JobState.ENDED not in reachable_from(state)] == []
    assert reachable_from(JobState.ENDED) == {JobState.ENDED}


def test_every_trigger_has_a_row():
    assert {trigger for _, trigger in TRANSITIONS} == set(JobTrigger)


def test_a_transition_that_is_not_in_the_table_is_an_error():
    machine = JobStateMachine()
    with pytest.raises(IllegalTransition, match="ALL_RESUMED in state JOINING"):
        machine.fire(JobTrigger.ALL_RESUMED)
    assert machine.state is INITIAL


def test_the_state_cannot_be_assigned():
    with pytest.raises(AttributeError):
        JobStateMachine().state = JobState.TRAINING
