"""What an update and its tail do to rank-local state, and which changes of shared items are seen."""

import os

import numpy as np
import pytest

import rankguard
from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage
from rankguard.state.format.local_state import FOUND
from rankguard.state.memory.copies import ready_report
from rankguard.state.memory.files import new_local_buffer_files
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.worker.audit.replicas import Difference, refuse_differences
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.monitor.stop_protocol import StopProtocol
from rankguard.worker.phases import PhaseMachine, Trigger
from rankguard.worker.step.local_state_saver import LocalStateSaver
from rankguard.worker.step.observations import Observations


class Entries(dict):
    def save(self, local_state):
        local_state.update(self)


@pytest.fixture
def buffers():
    fds = new_local_buffer_files()
    yield LocalBuffers(fds)
    for fd in fds:
        os.close(fd)


def digests_of(buffers, in_block, in_tail):
    entries = Entries({"named": b"0", FOUND + "loss": b"0", FOUND + "limit": b"1"})
    saver = LocalStateSaver(buffers, [entries])
    saver.save_before_update(1)
    entries.update(in_block)
    saver.save_after_update(1, tail_counts=True)
    assert list(ready_report([], buffers).voted_commits) == [1]
    entries.update(in_tail)
    saver.save_at_step_start(1, saver.read(), tail_changed=bool(in_tail), in_doubt=False)
    assert list(ready_report([], buffers).own_commits) == [1]
    assert saver.effect == in_block | in_tail
    return saver.block_digest, saver.effect_digest


def test_found_state_and_the_tail_are_in_the_effect_but_ask_for_no_undo_copy(buffers):
    changes = [({}, {}), ({FOUND + "loss": b"1"}, {}), ({}, {"named": b"2"}), ({"named": b"3"}, {})]
    of_blocks, of_all = zip(*(digests_of(buffers, *change) for change in changes), strict=True)
    assert of_blocks[0] == of_blocks[1] == of_blocks[2] != of_blocks[3]
    assert len(set(of_all)) == 4


def test_an_effect_is_portable_once_its_entries_have_changed_alike_and_until_they_differ():
    observations = Observations()
    observed = observations.of("step")
    assert not observed.is_portable({FOUND + "counts#0": b"1"})
    observed.note_compared({FOUND + "counts#0": b"1"}, differs=False)
    observations.update_local_state()
    observations.save(saved := {})
    later = Observations()
    later.load(saved)
    assert later.of("step").is_portable({FOUND + "counts#1": b"2"})
    assert not later.of("work 0").is_portable({FOUND + "counts#1": b"2"})
    observed.note_compared({}, differs=True)
    assert not observed.is_portable({})


def test_a_found_item_that_differs_is_inexact_and_a_named_one_is_refused(capsys):
    monitor = Monitor(0, StatusPage())
    keys = [FOUND + "target", "model"]
    with pytest.raises(rankguard.UsageError, match="cannot protect 'model'"):
        refuse_differences([Difference(key, 0, {0: 1, 1: 2}) for key in keys], keys, 1, monitor)
    assert "a recovery cannot bring back 'target'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.data["losses"].append(1.0),
        lambda state: state.data["nested"].update(count=1),
        lambda state: state.data["array"].fill(1),
        lambda state: setattr(state, "best", 0.5),
    ],
)
def test_a_change_of_data_is_seen(change):
    @rankguard.resilient(framework="numpy")
    def train(job):
        data = {"losses": [0.0] * 9999, "nested": {"count": 0}, "array": np.zeros(9999)}
        state = job.protect(data=data, best=float("nan"))
        versions = job._attempt.protected.versions
        before = versions()
        assert versions() == before
        change(state)
        assert versions() != before

    train()


def stopped_in_tail(commit):
    page = StatusPage()
    phases = PhaseMachine(page)
    for trigger in ["FORM_GROUP", "DONE", "DONE", "VOTE", "PASS", "DONE", commit]:
        phases.fire(Trigger[trigger])
    stop = StopProtocol(page, phases)
    stop.note_stop(pb.Order(), now=100)
    return phases, stop


def test_a_tail_that_changes_state_gets_time_and_the_rank_is_not_stuck_after_it():
    phases, stop = stopped_in_tail("COMMIT_BLOCK")
    assert (stop.should_abort(101), stop.should_interrupt(120), stop.should_interrupt(140)) == (True, False, True)
    assert not stop.give_up_if_stuck(120, cannot_come_out=False)
    phases.fire(Trigger.NEXT)
    assert [stop.give_up_if_stuck(now, cannot_come_out=False) for now in (121, 130)] == [False, True]


def test_an_abort_that_leaves_garbage_waits_until_the_tail_is_interrupted():
    _, stop = stopped_in_tail("COMMIT")
    assert (stop.should_abort(100), stop.should_interrupt(100)) == (True, False)
    assert (stop.should_abort(100, leaves_garbage=True), stop.should_abort(101, leaves_garbage=True)) == (False, True)
    assert stop.should_interrupt(101)
