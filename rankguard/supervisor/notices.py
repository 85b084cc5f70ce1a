"""Every event's fields and its plain sentence, and the verdict of a failed job."""

import json
from collections.abc import Iterable, Mapping

from rankguard.faults.wording import by_rank, count, gist, rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.blame import Symptom
from rankguard.supervisor.plan import Plan
from rankguard.supervisor.ranks import Rank, Status

_DETAIL_LINES = 16
_BYSTANDER = "only stood by"
_HAD = {
    "communication": "had a communication error",
    "device": "had a device error",
    "exit": "died",
    "hang": "hung",
    "memory": "ran out of memory",
    "result": "got a bad result",
    "user": "hit an error in the script",
}


def _notice(event: str, sentence: str, /, **fields: object) -> pb.Notice:
    return pb.Notice(event=event, sentence=sentence, fields_json=json.dumps(fields))


def worker_started(rank: Rank, pid: int) -> pb.Notice:
    sentence = f"rank {rank.number} started on {rank.host} as process {pid}"
    return _notice("worker_started", sentence, rank=rank.number, host=rank.host, pid=pid)


def fault(symptom: Symptom, begun: bool, fatal: bool) -> pb.Notice:
    """The sentence for a fatal fault leaves the cause to the verdict."""
    rank, fault = symptom.rank, symptom.fault
    who = f"rank {rank.number} on {rank.host}"
    when = f" in step {fault.step}" if begun else ""
    if fatal:
        sentence = f"{who} {_HAD[fault.kind]}{when}"
    elif fault.kind == "exit":
        how, comma, words = fault.message.partition(",")
        sentence = f"{who} {how}{when}{comma}{words} (log: {rank.log})"
    else:
        sentence = f"{who} {_HAD[fault.kind]}{when}: {fault.message} (log: {rank.log})"
    return _notice(
        "fault",
        sentence,
        kind=fault.kind,
        rank=rank.number,
        host=rank.host,
        step=fault.step,
        message=fault.message,
    )


def stage(stage: pb.Stage, seconds: float) -> pb.Notice:
    name = pb.Stage.Name(stage).lower()
    sentence = f"  {name.replace('_', ' ')} took {seconds * 1000:.0f} ms"
    return _notice("stage", sentence, name=name, seconds=round(seconds, 6))


def recovered(plan: Plan, steps_lost: int, seconds: float, setup_seconds: float) -> pb.Notice:
    if plan.source == "replica":
        how = by_rank({receiver: f"got the state of rank {donor}" for donor, receiver in plan.transfers[:8]})
    elif plan.source == "own":
        how = "every rank kept its own state"
    else:
        how = "no rank had whole state, so TRAINING STARTS OVER" if steps_lost else "training had not begun"
    return _notice(
        "recovered",
        f"recovered in {seconds:.2f} s: {how}; going on at step {plan.step}, {count(steps_lost, 'step')} lost",
        step=plan.step,
        source=plan.source,
        steps_lost=steps_lost,
        seconds=round(seconds, 6),
        setup_seconds=round(setup_seconds, 6),
    )


def warning(text: str, **fields: object) -> pb.Notice:
    return _notice("warning", f"warning: {text}", message=text, **fields)


def replaced_bystander(rank: Rank, why: str) -> pb.Notice:
    return warning(f"rank {rank.number} {why}, and is replaced without blame", rank=rank.number)


def outvoted(plan: Plan) -> pb.Notice:
    return warning(
        f"{', '.join(plan.disputed)} on {rank_list(plan.outvoted)} differed from the other ranks' and is "
        "overwritten with theirs; if it changes outside job.update(), the result may differ from an unbroken run"
    )


def restarted_whole(number: int, limit: int) -> pb.Notice:
    return warning(f"the script does not use rankguard's API, so all ranks start again ({number} of {limit})")


def job_ended(exit_code: int, why: str, cause: str, goodput: float | None, ranks: Iterable[Rank]) -> pb.Notice:
    share = "" if goodput is None or exit_code else f"; goodput {goodput:.1%}"
    return _notice(
        "job_ended",
        f"job ended with exit code {exit_code}: {why}{share}",
        exit_code=exit_code,
        reason=f"{why}: {cause}" if cause else why,
        goodput=None if goodput is None else round(goodput, 6),
        steps_reported=sum(rank.steps_reported for rank in ranks),
    )


def verdict(symptom: Symptom, begun: bool, ranks: Iterable[Rank], heard: Mapping[int, pb.Fault]) -> list[str]:
    rank, fault = symptom.rank, symptom.fault
    others = {r.number: _part_of(r, heard.get(r.number, r.sighting.failing), fault) for r in ranks if r is not rank}
    details = fault.details.splitlines()
    if len(details) > _DETAIL_LINES:
        details[1 : 2 - _DETAIL_LINES] = ["  ..."]
    return [
        *(f"    {line[:300]}" for line in details),
        f"  culprit: rank {rank.number} on {rank.host}" + (f", in step {fault.step}" if begun else ""),
        f"  cause:   {fault.message}",
        *([f"  hint:    {fault.hint}"] if fault.hint else []),
        f"  log:     {rank.log}",
        *([f"  others:  {by_rank(others)}"] if others else []),
    ]


def _part_of(rank: Rank, own: pb.Fault, cause: pb.Fault) -> str:
    if not own.kind:
        return "had finished" if rank.status is Status.EXITED else _BYSTANDER
    if gist(own) == gist(cause):
        return "failed in the same way"
    return _BYSTANDER if own.echo or own.kind == "communication" else "then failed too"
