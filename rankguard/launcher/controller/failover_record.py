"""What an agent remembers of the job, so that a new controller can learn it, even in the middle of a recovery."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rankguard.proto import control_pb2 as pb

_HOLD_UNTIL_THE_NEXT_FORM = ("halted", "ready", "stuck", "finished", "paused", "exited", "fault", "spoilt")
_OF_A_STOP = ("halted", "ready", "stuck")


@dataclass
class _Rank:
    standing: pb.Standing = pb.UNSTARTED
    reports: dict[str, pb.Report] = field(default_factory=dict)  # the first of each kind that still holds

    def forget(self, *kinds: str) -> None:
        for kind in kinds:
            self.reports.pop(kind, None)


class Recollection:
    def __init__(self) -> None:
        self._known = pb.Recollection()
        # Not fields of that message: protobuf would keep every value that they ever had.
        self._roster: pb.Roster | None = None
        self._memo: pb.Memo | None = None
        self._memo_at = 0.0
        self._ranks: dict[int, _Rank] = {}

    def note_seated(self, ranks: Iterable[int]) -> None:
        self._ranks = {number: _Rank() for number in ranks}

    def is_working(self, rank: int) -> bool:
        return self._ranks[rank].standing == pb.WORKING

    def note_order(self, order: pb.Order) -> None:
        known, body = self._known, order.WhichOneof("body")
        known.generation = max(known.generation, order.generation)
        if body == "roster":
            self._roster = order.roster
        elif body == "memo":
            self._memo, self._memo_at = order.memo, time.monotonic()
        elif body == "form" and self._ranks:
            known.formed = order.generation
        for number in self._ranks.keys() & (order.ranks or self._ranks):
            rank = self._ranks[number]
            if body == "form" and rank.standing != pb.GONE:
                self._ranks[number] = _Rank(pb.WORKING)
            elif body in ("start", "stand_in"):
                self._ranks[number] = _Rank(pb.ORDERED if body == "start" and not order.start.hold else pb.UNSTARTED)
            elif body == "stop" and rank.standing == pb.WORKING:
                rank.standing = pb.STOPPING
                rank.forget("finished", "paused")
            elif body == "proceed":
                rank.forget("paused")
            elif order.notice.event == "fault":
                rank.forget("fault", "spoilt")

    def note_report(self, report: pb.Report) -> None:
        """A worker is not told of a second stop, so its answers to the first are made to count for that."""
        rank, body = self._ranks[report.rank], report.WhichOneof("body")
        if body == "started":
            rank.standing = pb.BOOTING
        elif rank.standing in (pb.UNSTARTED, pb.ORDERED):
            return
        elif body == "exited":
            rank.standing = pb.GONE
            rank.forget(*_OF_A_STOP, "finished", "paused")
        elif report.reached.stage == pb.RESUME:
            self._known.resumed = report.generation
        elif body in _OF_A_STOP and rank.standing != pb.WORKING:
            report.generation = self._known.generation
        if body in _HOLD_UNTIL_THE_NEXT_FORM:
            rank.reports.setdefault(body, report)

    def answer_to_stop(self, rank: int, passed: int) -> Iterator[pb.Report]:
        """For a rank that was in no group when the order came."""
        standing, reports = self._ranks[rank].standing, self._ranks[rank].reports
        if standing in (pb.BOOTING, pb.GONE, pb.UNSTARTED):
            yield pb.Report(rank=rank, generation=self._known.generation, halted=pb.Halted(passed=passed))
        for report in (reports[body] for body in _OF_A_STOP if body in reports):
            again = pb.Report.FromString(report.SerializeToString())  # the first may still be on its way out
            again.generation = self._known.generation
            yield again

    def for_hello(self) -> pb.Recollection:
        standings = {number: rank.standing for number, rank in self._ranks.items()}
        known = pb.Recollection(roster=self._roster, memo=self._memo, ranks=standings)
        known.MergeFrom(self._known)
        known.memo_age_seconds = time.monotonic() - self._memo_at
        return known

    def reports(self) -> list[pb.Report]:
        return [report for rank in self._ranks.values() for report in rank.reports.values()]
