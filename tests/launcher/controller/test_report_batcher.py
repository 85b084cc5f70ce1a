"""What an agent sends at once, and what waits for the other ranks of its host."""

import pytest

from rankguard.launcher.controller.report_batcher import ReportBatcher
from rankguard.proto import control_pb2 as pb

RANKS = range(3)
BROKEN_LINK = pb.Fault(kind="communication", secondary=True)


class Host:
    def __init__(self):
        self.batcher = ReportBatcher(lambda: pb.HealthBatch(store_port=1))
        self._sent = []
        self.batcher.connect(self._sent.append)

    def order(self, working=RANKS, **order):
        self.batcher.note_order(pb.Order(**order), RANKS, working)

    def report(self, *ranks, **body):
        """Returns what has gone out since the last call."""
        for rank in ranks:
            self.batcher.report(pb.Report(rank=rank, **body))
        sent = list(map(contents, self._sent))
        self._sent.clear()
        return sent


def contents(message):
    reports = [message.report] if message.HasField("report") else message.reports.reports
    has_health = message.health.store_port or message.reports.health.store_port
    return " ".join(["health"] * has_health + [f"{report.WhichOneof('body')}{report.rank}" for report in reports])


@pytest.fixture
def host():
    """It trains."""
    host = Host()
    host.order(ranks=RANKS, start={})
    assert host.report(*RANKS, started={}) == ["started0 started1 started2"]
    assert host.report(*RANKS, ready={}) == ["health ready0", "health ready1 ready2"]
    host.order(form={})
    for stage in (pb.REBUILD_GROUP, pb.REPAIR):
        assert host.report(0, 1, stage_done={"stage": stage}) == []
        assert host.report(2, stage_done={"stage": stage}) == ["stage_done0 stage_done1 stage_done2"]
    assert host.report(1, stage_done={"stage": pb.RESUME}) == ["stage_done1"]
    assert host.report(0, 2, stage_done={"stage": pb.RESUME}) == []
    return host


@pytest.mark.parametrize("kind", ["fault", "exited", "stuck", "leaving", "bad_state", "warning"])
def test_what_is_not_routine_goes_at_once_and_overtakes_nothing(host, kind):
    host.order(stop={})
    assert host.report(0, halted={}) == []
    assert host.report(1, **{kind: {}}) == ["health " * (kind in ("fault", "exited")) + "halted0", f"{kind}1"]


def test_a_silent_rank_holds_up_the_others_only_until_the_next_heartbeat(host):
    host.order(stop={})
    assert host.report(0, 1, halted={}) == []
    host.batcher.flush(with_health=True)
    assert host.report() == ["health halted0 halted1"]
    assert host.report(2, halted={}) == ["halted2"]


def test_no_report_waits_for_a_rank_that_has_died_or_is_replaced(host):
    host.order(stop={})
    host.report(1, exited={})
    assert host.report(0, halted={}) == []
    host.order(ranks=[2], start={})
    assert host.report() == ["halted0"]
    assert host.report(0, ready={}) == []
    assert host.report(2, started={}) == ["health ready0 started2"]
    assert host.report(2, ready={}) == ["health ready2"]


def test_only_the_first_broken_link_is_news(host):
    assert host.report(0, 1, fault=BROKEN_LINK) == ["health", "fault0"]
    host.order(stop={})
    assert host.report(2, fault=BROKEN_LINK) == []
    assert host.report(*RANKS, halted={}) == ["health fault1 fault2 halted0 halted1 halted2"]
    assert host.report(2, fault=pb.Fault(kind="communication", secondary=True, sticky=True)) == ["health", "fault2"]


def test_each_pause_and_the_end_take_one_message(host):
    for _ in range(2):
        assert host.report(*RANKS, paused={}) == ["health paused0 paused1 paused2"]
        host.order(proceed={})
    assert host.report(*RANKS, finished={}) == ["health finished0 finished1 finished2"]


def test_a_new_stream_gets_nothing_that_waited_for_the_last(host):
    host.order(stop={})
    host.report(0, halted={})
    sent = []
    host.batcher.connect(sent.append)
    host.report(1, 2, halted={})
    assert list(map(contents, sent)) == ["halted1 halted2"]
