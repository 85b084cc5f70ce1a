"""Gathers the routine reports of a host's ranks into one message for each stage.

A report waits only while another rank of this host still owes the same one, so the controller could not have gone on
without that anyway. Whatever waits goes out before a fault, and with each heartbeat. The controller's deadlines count
up to the last heartbeat, so a rank is never blamed for a report that is waiting here.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from rankguard.faults.classify import may_come_from_elsewhere
from rankguard.proto import control_pb2 as pb

_STAGES = {pb.STOP: "stop", pb.CLEAN: "ready", pb.REBUILD_GROUP: "rebuild", pb.REPAIR: "repair", pb.RESUME: "resume"}
# A rank that makes one of these has made or passed over those before it.
_IN_ORDER = ("started", "halted", "stop", "ready", "rebuild", "repair", "resume", "paused", "finished")
_AFTER_HEALTH = {"ready", "paused", "finished", "fault", "exited"}  # the controller judges these by the job's progress


class ReportBatcher:
    def __init__(self, health: Callable[[], pb.HealthBatch]) -> None:
        self._health = health
        self._send: Callable[[pb.AgentMessage], None] | None = None
        self._waiting: list[pb.Report] = []
        self._kinds: set[str] = set()  # of those
        self._owing: dict[str, set[int]] = defaultdict(set)  # ranks, by kind of report
        self._has_been_ready = False
        self._resumed: int | None = None  # the generation
        self._expects_broken_links = False  # the controller knows of a fault, or is about to

    def connect(self, send: Callable[[pb.AgentMessage], None] | None) -> None:
        """None while there is no stream. What waits is dropped: a greeting has all that still holds."""
        self._send = send
        self._take()

    def note_order(self, order: pb.Order, ranks: Collection[int], working: Collection[int]) -> None:
        """`ranks` are this host's, and `working` are those that were in a group when the order came."""
        match order.WhichOneof("body"):
            case "start":
                self._expect(order.ranks, *(() if order.start.kill_only else ("started", "ready")))
            case "report_from_memory":
                self._expect(order.ranks)
            case "stop":
                self._expects_broken_links = True
                self._expect(working, "halted", "stop", "ready")
            case "form":
                self._expects_broken_links = False
                self._resumed = None
                self._expect(ranks, "rebuild", "repair", "paused", "finished")
            case "proceed":
                self._expect(ranks, "paused", "finished")
        self._flush_if_complete()

    def report(self, report: pb.Report) -> None:
        kind = _kind_of(report)
        if kind == "resume" and report.generation == self._resumed:
            return  # the first has said that all ranks have resumed
        if kind in _IN_ORDER or self._is_consequence(report):
            self._hold(report, kind)
            self._flush_if_complete()
        else:
            self._send_at_once(report, kind)
        if kind == "resume":
            self._resumed = report.generation
        elif kind == "ready" and not self._has_been_ready:  # the first shows that the script uses the API
            self._has_been_ready = True
            self.flush()

    def report_together(self, reports: Iterable[pb.Report]) -> None:
        """For routine reports that the agent makes itself."""
        for report in reports:
            self._hold(report, _kind_of(report))
        self._flush_if_complete()

    def flush(self, with_health: bool = False) -> None:
        with_health |= not self._kinds.isdisjoint(_AFTER_HEALTH)
        reports = self._take()
        if not self._send:  # the steps wait in the status pages
            return
        health = self._health() if with_health else None
        if reports:
            self._send(pb.AgentMessage(reports=pb.ReportBatch(health=health, reports=reports)))
        elif with_health:
            self._send(pb.AgentMessage(health=health))

    def _is_consequence(self, report: pb.Report) -> bool:
        """Such a fault only makes its rank a suspect, and counts once all ranks have halted."""
        fault = report.fault
        return self._expects_broken_links and fault.secondary and may_come_from_elsewhere(fault) and not fault.sticky

    def _hold(self, report: pb.Report, kind: str) -> None:
        self._waiting.append(report)
        self._kinds.add(kind)
        if kind in _IN_ORDER:
            for done in _IN_ORDER[: _IN_ORDER.index(kind) + 1]:
                self._owing[done].discard(report.rank)

    def _send_at_once(self, report: pb.Report, kind: str) -> None:
        if kind in ("exited", "stuck"):
            self._expect([report.rank])
        self._expects_broken_links |= kind in ("fault", "exited")
        self.flush(with_health=kind in _AFTER_HEALTH)
        if self._send:
            self._send(pb.AgentMessage(report=report))

    def _expect(self, ranks: Iterable[int], *kinds: str) -> None:
        """From now on, these ranks owe these reports and no others."""
        for kind in _IN_ORDER:
            if kind in kinds:
                self._owing[kind].update(ranks)
            else:
                self._owing[kind].difference_update(ranks)

    def _flush_if_complete(self) -> None:
        if any(kind != "fault" and not self._owing[kind] for kind in self._kinds):
            self.flush()

    def _take(self) -> list[pb.Report]:
        reports = self._waiting
        self._waiting = []
        self._kinds = set()
        return reports


def _kind_of(report: pb.Report) -> str:
    body = report.WhichOneof("body") or ""
    return _STAGES[report.stage_done.stage] if body == "stage_done" else body
