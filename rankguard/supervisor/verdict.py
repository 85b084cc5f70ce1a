"""The verdict of a failed job: the lines that name the culprit, the cause, and what the other ranks did."""

from collections.abc import Iterable, Mapping

from rankguard.faults.classify import may_come_from_elsewhere
from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import by_rank, error_signature
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank, RankStatus
from rankguard.supervisor.detect.root_cause import Symptom

_DETAIL_LINES = 16
_DETAIL_COLUMNS = 300
_BYSTANDER = "only stood by"
_MAY_COME_FROM_TORCH = (FaultKind.EXIT, FaultKind.HANG, FaultKind.COMMUNICATION, FaultKind.RESULT, FaultKind.USER)


def lines(culprit: Symptom, knows_step: bool, ranks: Iterable[Rank], first_faults: Mapping[int, pb.Fault]) -> list[str]:
    rank = culprit.rank
    fault = culprit.fault
    when = f", in step {fault.step}" if knows_step else ""
    if fault.kind == FaultKind.HOST:
        return [f"  culprit: host {rank.host}{when}", f"  cause:   {fault.message}"]
    who = "not known" if fault.culprit_unknown else f"rank {rank.number} on {rank.host}"
    text = [*_details(fault), f"  culprit: {who}{when}", f"  cause:   {fault.message}"]
    if fault.hint:
        text.append(f"  hint:    {fault.hint}")
    text.append(f"  log:     {rank.log}")
    others = {other.number: _role_of(other, first_faults, fault) for other in ranks if other is not rank}
    if others and not fault.culprit_unknown:
        text.append(f"  others:  {by_rank(others)}")
    return text


def on_version(fault: pb.Fault, warning: str) -> list[str]:
    """Repeats the warning of an untested torch, if that may have caused the fault."""
    return [f"  note:    {warning}"] if warning and fault.kind in _MAY_COME_FROM_TORCH else []


def _details(fault: pb.Fault) -> list[str]:
    """A long traceback keeps its first line and its end."""
    details = fault.details.splitlines()
    if len(details) > _DETAIL_LINES:
        details = [details[0], "  ...", *details[2 - _DETAIL_LINES :]]
    return [f"    {line[:_DETAIL_COLUMNS]}" for line in details]


def _role_of(rank: Rank, first_faults: Mapping[int, pb.Fault], cause: pb.Fault) -> str:
    own = first_faults.get(rank.number, rank.probe_result.failing)
    if not own.kind:
        return "had finished" if rank.status is RankStatus.EXITED else _BYSTANDER
    if error_signature(own) == error_signature(cause):
        return "failed in the same way"
    return _BYSTANDER if may_come_from_elsewhere(own) else "then failed too"
