"""A rank whose vote has failed, with the test in the agent's place."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rankguard.common.syscalls import memfd_create
from rankguard.errors import PeerConnectionError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import receive_frame, send_frame
from rankguard.proto.status_page import StatusPage
from rankguard.worker.monitor.stop_protocol import Interrupted
from rankguard.worker.monitor.supervised import SupervisedMonitor
from rankguard.worker.phases import Trigger


@pytest.mark.parametrize(("earlier", "now"), [(3, 8), (9, 7)])
def test_a_voter_follows_the_resolution_of_this_incident_and_not_of_the_last(earlier, now, monkeypatch):
    agent, worker = socket.socketpair()
    page_fd = memfd_create("page")
    page = StatusPage.mapped(page_fd)
    monkeypatch.setenv("RANK", "0")
    monitor = SupervisedMonitor(pb.Schedule())
    monitor.attach(SimpleNamespace(assignment=pb.Assignment(), page_fd=page_fd, socket_fd=worker.fileno()))
    group = SimpleNamespace(silent_failure=lambda: None, cannot_be_aborted=False, rejoins=True, aborts_silently=False)
    group.is_broken = lambda: False
    monitor.start(group, abort=lambda first: None, hand_over=lambda: None)
    send_frame(agent, pb.Order(generation=1, resolve_vote=pb.ResolveVote(passed=earlier)))
    send_frame(agent, pb.Order(generation=1, form=pb.FormGroup(commit_index=7)))
    monitor.next_order()
    for trigger in (Trigger.FORM_GROUP, Trigger.DONE, Trigger.DONE, Trigger.VOTE):
        monitor.phases.fire(trigger)
    with ThreadPoolExecutor(1) as pool:
        vote = pool.submit(monitor.pass_vote, 8, PeerConnectionError("cut"))
        assert receive_frame(agent, pb.Report)[0].fault.kind == "communication"
        send_frame(agent, pb.Order(generation=2, stop=pb.Stop()))
        assert receive_frame(agent, pb.Report)[0].halted.passed == 7
        send_frame(agent, pb.Order(generation=2, resolve_vote=pb.ResolveVote(passed=now)))
        outcome = vote.exception(60)
    monitor.leave_function(Trigger.FAIL)
    monitor.close()
    assert (page.passed, type(outcome)) == (now, type(None) if now == 8 else Interrupted)
