"""A rank whose vote was cut, with the test in the agent's place."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rankguard.errors import PeerError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import receive_frame, send_frame
from rankguard.proto.status_page import Page
from rankguard.worker.comm.agent_link import Link
from rankguard.worker.monitor.base import Hold, Interrupted
from rankguard.worker.monitor.thread import Sentry


@pytest.mark.parametrize(("earlier", "now"), [(3, 8), (9, 7)])
def test_a_voter_heeds_this_incidents_word_and_not_the_last_ones(earlier, now):
    agent, worker = socket.socketpair()
    page = Page()
    sentry = Sentry(0, page, Link(worker.fileno(), page), pb.Assignment())
    group = SimpleNamespace(silent_failure=lambda: None)
    sentry.start(group, abort=lambda first: None, hand_over=lambda: None)
    send_frame(agent, pb.Order(generation=1, settle=pb.Settle(passed=earlier)))
    send_frame(agent, pb.Order(generation=1, form=pb.Form(mark=7)))
    sentry.next_order()
    sentry.hold = Hold.GATE
    with ThreadPoolExecutor(1) as pool:
        gate = pool.submit(sentry.pass_gate, 8, PeerError("cut"))
        assert receive_frame(agent, pb.Report)[0].fault.kind == "communication"
        send_frame(agent, pb.Order(generation=2, stop=pb.Stop()))
        assert receive_frame(agent, pb.Report)[0].halted.passed == 7
        send_frame(agent, pb.Order(generation=2, settle=pb.Settle(passed=now)))
        outcome = gate.exception(60)
    sentry.come_out()
    sentry.retire()
    assert (page.passed, type(outcome)) == (now, type(None) if now == 8 else Interrupted)
