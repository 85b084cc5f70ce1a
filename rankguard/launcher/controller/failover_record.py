"""What an agent remembers of the job, so that a new controller can learn it, even in the middle of a recovery."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import MOST_REMEMBERED
from rankguard.proto.events import FaultEvent
from rankguard.proto.membership import with_change

# Kinds of report.
_KEPT_UNTIL_NEXT_GROUP = ("halted", "ready", "stuck", "finished", "paused", "exited", "fault", "bad_state")
_ANSWERS_TO_STOP = ("halted", "ready", "stuck")


@dataclass
class _RankRecord:
    process_state: pb.ProcessState = pb.UNSTARTED
    reports: dict[str, pb.Report] = field(default_factory=dict)  # the first of each kind that still holds

    def forget(self, *kinds: str) -> None:
        for kind in kinds:
            self.reports.pop(kind, None)


class FailoverRecorder:
    def __init__(self) -> None:
        self._known = pb.FailoverRecord()
        # Not fields of that message: protobuf would keep every value that they ever had.
        self.membership = pb.Membership()
        self._controller_state: pb.ControllerState | None = None
        self._controller_state_at = 0.0
        self._ranks: dict[int, _RankRecord] = {}
        self._lasting: dict[tuple[str, str], pb.Report] = {}  # these hold for the job, whatever becomes of their rank

    def note_assigned(self, ranks: Iterable[int]) -> None:
        self._ranks = {number: _RankRecord() for number in ranks}

    def is_working(self, rank: int) -> bool:
        return self._ranks[rank].process_state == pb.WORKING

    def note_order(self, order: pb.Order) -> None:
        known = self._known
        body = order.WhichOneof("body")
        known.generation = max(known.generation, order.generation)
        if body == "membership":
            self.membership = order.membership
        elif body == "membership_change":
            self.membership = with_change(self.membership, order.membership_change)
        elif body == "controller_state":
            self._controller_state = order.controller_state
            self._controller_state_at = time.monotonic()
        elif body == "form" and self._ranks:
            known.formed = order.generation
        for number in self._ranks.keys() & (order.ranks or self._ranks):
            rank = self._ranks[number]
            if body == "form" and rank.process_state != pb.GONE:
                self._ranks[number] = _RankRecord(pb.WORKING)
            elif body == "start" and not order.start.kill_only:
                self._ranks[number] = _RankRecord(pb.ORDERED)
            elif body in ("start", "report_from_memory"):
                self._ranks[number] = _RankRecord(pb.UNSTARTED)
            elif body == "stop" and rank.process_state == pb.WORKING:
                rank.process_state = pb.STOPPING
                rank.forget("finished", "paused")
            elif body == "proceed":
                rank.forget("paused")
            elif order.notice.event == FaultEvent.NAME:
                rank.forget("fault", "bad_state")

    def note_report(self, report: pb.Report) -> None:
        """A worker is not told of a second stop, so its answers to the first are made to count for that."""
        rank = self._ranks[report.rank]
        body = report.WhichOneof("body")
        if body in ("info", "inexact") and len(self._lasting) < MOST_REMEMBERED:
            self._lasting.setdefault((report.info.text, report.inexact.name), report)
        if body == "started":
            rank.process_state = pb.BOOTING
        elif rank.process_state in (pb.UNSTARTED, pb.ORDERED):
            return
        elif body == "exited":
            rank.process_state = pb.GONE
            rank.forget(*_ANSWERS_TO_STOP, "finished", "paused")
        elif report.stage_done.stage == pb.RESUME:
            self._known.resumed = report.generation
        elif body in _ANSWERS_TO_STOP and rank.process_state != pb.WORKING:
            report.generation = self._known.generation
        if body in _KEPT_UNTIL_NEXT_GROUP:
            rank.reports.setdefault(body, report)

    def answer_to_stop(self, rank: int, passed: int) -> Iterator[pb.Report]:
        """For a rank that was in no group when the order came."""
        process_state = self._ranks[rank].process_state
        reports = self._ranks[rank].reports
        if process_state in (pb.BOOTING, pb.GONE, pb.UNSTARTED):
            yield pb.Report(rank=rank, generation=self._known.generation, halted=pb.Halted(passed=passed))
        for report in (reports[body] for body in _ANSWERS_TO_STOP if body in reports):
            again = pb.Report.FromString(report.SerializeToString())  # the first may still be on its way out
            again.generation = self._known.generation
            yield again

    def greeting(self) -> pb.AgentMessage:
        """The reports that still hold, for after the Hello."""
        return pb.AgentMessage(reports=pb.ReportBatch(reports=self.reports()))

    def for_hello(self) -> pb.FailoverRecord:
        states = {number: rank.process_state for number, rank in self._ranks.items()}
        known = pb.FailoverRecord(membership=self.membership, controller_state=self._controller_state, ranks=states)
        known.MergeFrom(self._known)
        known.controller_state_age_seconds = time.monotonic() - self._controller_state_at
        return known

    def reports(self) -> list[pb.Report]:
        of_ranks = (report for rank in self._ranks.values() for report in rank.reports.values())
        return [*self._lasting.values(), *of_ranks]
