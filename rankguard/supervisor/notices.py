"""Builds the controller's notices. Each is an event for events.jsonl, with a sentence for the console."""

import os
from collections import defaultdict
from collections.abc import Iterable

from rankguard.common.quantities import format_duration
from rankguard.faults.kinds import FaultKind, traits_of
from rankguard.faults.phrases import by_rank, count, not_exact, rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.proto.enum_names import STAGE_NAMES
from rankguard.proto.events import (
    AdviceEvent,
    BatchSkippedEvent,
    ControllerRestartedEvent,
    FaultEvent,
    HostJoinedEvent,
    HostRetiredEvent,
    InfoEvent,
    JobEndedEvent,
    PausedEvent,
    ProgressEvent,
    RecoveredEvent,
    RequestedEvent,
    ResumedEvent,
    ResumedInexactEvent,
    SpareJoinedEvent,
    SpikeEvent,
    StageEvent,
    StragglerEvent,
    WaitingEvent,
    WarningEvent,
    WorkerStartedEvent,
)
from rankguard.supervisor.cluster.hosts import Host, Slot
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.detect.stragglers import Straggler
from rankguard.supervisor.policy.repair_plan import RepairPlan
from rankguard.supervisor.policy.save_schedule import CheckpointInterval, SnapshotInterval

_UNPROTECTED = "nothing was passed to job.protect(), so NO MODEL OR OPTIMIZER IS RESTORED"


def worker_started(rank: Rank, pid: int) -> pb.Notice:
    sentence = f"rank {rank.number} started on {rank.host} as process {pid}"
    return WorkerStartedEvent(rank=rank.number, host=rank.host, pid=pid).notice(sentence)


def fault(symptom: Symptom, knows_step: bool, fatal: bool) -> pb.Notice:
    """The sentence for a fatal fault leaves the cause to the verdict."""
    rank = symptom.rank
    fault = symptom.fault
    who = f"rank {rank.number} on {rank.host}"
    when = f" in step {fault.step}" if knows_step else ""
    if fault.kind == FaultKind.HOST:
        sentence = fault.message + (f" (step {fault.step})" if knows_step else "")
    elif fault.culprit_unknown and fault.kind == FaultKind.COMMUNICATION:
        sentence = f"a communication error{when}, of no known rank: {fault.message}"
    elif fault.culprit_unknown:
        what = "the job's state is bad" if fault.bad_state else f"a bad result{when}, of no known rank"
        sentence = f"{what}: {fault.message}"
    elif fatal:
        sentence = f"{who} {traits_of(fault.kind).phrase}{when}"
    elif fault.kind == FaultKind.EXIT:
        how, comma, words = fault.message.partition(",")
        sentence = f"{who} {how}{when}{comma}{words} (log: {rank.log})"
    else:
        sentence = f"{who} {traits_of(fault.kind).phrase}{when}: {fault.message} (log: {rank.log})"
    notice = FaultEvent(
        kind=fault.kind,
        rank=None if fault.culprit_unknown else rank.number,
        host=None if fault.culprit_unknown else rank.host,
        step=fault.step if knows_step else None,
        message=fault.message,
    ).notice(sentence)
    if symptom.is_missing_from_log:
        notice.for_rank_log[rank.number] = f"{fault.kind} fault{when}: {fault.message}\n{fault.details}"
    return notice


def stage(stage: pb.Stage, seconds: float) -> pb.Notice:
    name = STAGE_NAMES[stage]
    sentence = f"  {name.replace('_', ' ')} took {seconds * 1000:.0f} ms"
    return StageEvent(name=name, seconds=round(seconds, 6)).notice(sentence)


def recovered(
    plan: RepairPlan, steps_lost: int, seconds: float, setup_seconds: float, redone_seconds: float, inexact: list[str]
) -> pb.Notice:
    """`redone_seconds` is how long the function had been between or after its loops, where nothing is committed."""
    if plan.source == "replica":
        donors_of = defaultdict(list)
        for transfer in plan.transfers[:8]:
            donors_of[transfer.receiver].append(transfer.donor)
        how = by_rank({receiver: f"got the state of {rank_list(donors)}" for receiver, donors in donors_of.items()})
    elif plan.source == "own":
        how = "every rank kept its own state"
    elif plan.source == "buddy":
        how = "all ranks went back to a snapshot, the lost part of which a buddy had kept"
    elif plan.saved:
        how = f"all ranks went back to a {plan.source}"
    else:
        how = "no rank had whole state, so TRAINING STARTS OVER" if steps_lost else "the first step was not yet done"
    outcome = f"{how}; going on at step {plan.step}, {count(steps_lost, 'step')} lost"
    if redone_seconds:
        outcome += f" in the job's loops; {redone_seconds:.0f} s of work outside them is done again"
    return _recovered(outcome, plan.step, plan.source, steps_lost, seconds, setup_seconds, inexact or None)


def recovered_unprotected(plan: RepairPlan, seconds: float, setup_seconds: float, inexact: list[str]) -> pb.Notice:
    outcome = f"going on at step {plan.step}, but {_UNPROTECTED}; how much training is lost is not known"
    return _recovered(outcome, plan.step, plan.source, None, seconds, setup_seconds, inexact)


def recovered_before_loops(seconds: float, had_entered: bool, inexact: list[str]) -> pb.Notice:
    """The function may be setting up, or training in a loop of its own, with or without checkpoints of its own."""
    if not had_entered:
        return _recovered("no rank had entered the resilient function yet", None, "scratch", 0, seconds, 0.0, None)
    outcome = (
        "the resilient function STARTS OVER, since it had begun no loop over job.steps() or job.batches(); "
        "how many steps it had done, if any, is not known"
    )
    return _recovered(outcome, None, "scratch", None, seconds, 0.0, inexact or None)


def _recovered(
    outcome: str,
    step: int | None,
    source: str,
    steps_lost: int | None,
    seconds: float,
    setup_seconds: float,
    inexact: list[str] | None,
) -> pb.Notice:
    """`inexact` is None for an exact recovery, and empty if what is missing has no name."""
    if inexact:
        outcome += f", but {not_exact(inexact)}"
    return RecoveredEvent(
        step=step,
        source=source,
        steps_lost=steps_lost,
        seconds=round(seconds, 6),
        setup_seconds=round(setup_seconds, 6),
        exact=inexact is None,
        inexact=inexact,
    ).notice(f"recovered in {seconds:.2f} s: {outcome}")


def progress(step: int, step_seconds: float, loss: float | None, goodput: float | None) -> pb.Notice:
    """With no sentence, it is for events.jsonl alone."""
    goodput = None if goodput is None else round(goodput, 6)
    return ProgressEvent(step=step, step_seconds=round(step_seconds, 6), loss=loss, goodput=goodput).notice("")


def requested(verb: str, by: str) -> pb.Notice:
    return RequestedEvent(command=verb, by=by).notice(f"asked to {verb} by {by}")


def paused(step: int) -> pb.Notice:
    return PausedEvent(step=step).notice(f"paused before step {step}")


def resumed(step: int) -> pb.Notice:
    return ResumedEvent(step=step, source="pause").notice(f"going on at step {step}")


def resumed_from(plan: RepairPlan) -> pb.Notice:
    path = os.fsdecode(plan.saved.snapshot.path if plan.saved else b"").encode(errors="backslashreplace").decode()
    return ResumedEvent(step=plan.step, source="checkpoint", path=path).notice(
        f"resumed at step {plan.step} from {path}"
    )


def resumed_inexact(step: int, names: list[str]) -> pb.Notice:
    return ResumedInexactEvent(step=step, inexact=names).notice(f"the resumption at step {step} is {not_exact(names)}")


def spike(symptom: Symptom) -> pb.Notice:
    fault = symptom.fault
    sentence = f"the spike guard held back step {fault.step}"
    return SpikeEvent(rank=symptom.rank.number, step=fault.step, message=fault.message).notice(sentence)


def batch_skipped(step: int) -> pb.Notice:
    return BatchSkippedEvent(step=step).notice(f"step {step} fails every time, so its batch is skipped")


def straggler(found: Straggler) -> pb.Notice:
    rank = found.rank
    ratio = found.slowdown
    return StragglerEvent(
        rank=rank.number,
        host=rank.host,
        step=rank.health.step,
        slowdown=round(ratio, 2),
        own_seconds=round(found.own_seconds, 6),
        usual_seconds=round(found.usual_seconds, 6),
    ).notice(
        f"rank {rank.number} on {rank.host} is a straggler: its own work takes about {found.own_seconds * 1000:.0f} ms "
        f"a step, {ratio:.1f} times the others' {found.usual_seconds * 1000:.0f} ms"
    )


def advice(interval: CheckpointInterval, ato_counts: pb.AtoCounts) -> pb.Notice:
    return AdviceEvent(
        checkpoint_every=interval.steps,
        seconds=round(interval.seconds, 6),
        save_seconds=round(interval.save_seconds, 6),
        faults=ato_counts.faults,
        steps=ato_counts.steps,
    ).notice(
        f"advice: with {count(ato_counts.faults, 'fault')} in {count(ato_counts.steps, 'step')}, and saves that hold "
        f"training up for {interval.save_seconds * 1000:.0f} ms, the best checkpoint interval is "
        f"{count(interval.steps, 'step')} ({interval.seconds:.1f} s): --checkpoint_every={interval.steps}, or auto"
    )


def snapshot_interval(interval: SnapshotInterval) -> pb.Notice:
    """It is no event, so that the events of a job with no fault do not depend on its speed."""
    return pb.Notice(
        sentence=f"a snapshot holds training up for {format_duration(interval.stall_seconds)}, so one is taken every "
        f"{format_duration(interval.seconds)} (--snapshot_every sets that)"
    )


def info(text: str) -> pb.Notice:
    return InfoEvent(message=text).notice(text)


def in_debugger(ranks: list[int]) -> pb.Notice:
    return info(f"the job waits for the debugger in {rank_list(ranks)}; no time limit runs meanwhile")


def warning(text: str, rank: int | None = None) -> pb.Notice:
    return WarningEvent(message=text, rank=rank).notice(f"warning: {text}")


def replaced_bystander(rank: Rank, why: str) -> pb.Notice:
    return warning(f"rank {rank.number} {why}, and is replaced without blame", rank=rank.number)


def outvoted(plan: RepairPlan) -> pb.Notice:
    return warning(
        f"{', '.join(plan.disputed)} on {rank_list(plan.outvoted)} differed from the other ranks' and is "
        "overwritten with theirs; if it changes outside job.update(), the result may differ from an unbroken run"
    )


def diverged(plan: RepairPlan) -> pb.Notice:
    where = "differs between the replicas"
    if plan.outliers:
        where = f"on {rank_list(plan.outliers)} differs from the majority's"
    return warning(f"{_names(plan.diverged)} {where}, so the state may be corrupt, and the last audited one is used")


def undeclared_only_copy(plan: RepairPlan) -> pb.Notice:
    return warning(
        f"{_names(plan.undeclared_only_copy)} is neither wrapped nor declared, and a repaired rank gets the only "
        "copy that is left. If ranks have their own, or all the same, say so with rankguard.per_group()"
    )


def saved_less(step: int, done: int) -> pb.Notice:
    return warning(
        f"the last save is of step {step}, and loses {count(done - step, 'step')}: the lost host alone had its ranks' "
        "later state, such as their generators. A shorter --snapshot_every loses less"
    )


def undeclared_differing(plan: RepairPlan) -> pb.Notice:
    return warning(
        f"{_names(plan.undeclared_differing)} is neither wrapped nor declared, and differs between ranks, so none is "
        "given another's and all go back to saved state. If ranks have their own, say so with rankguard.per_group()"
    )


def _names(keys: Iterable[str]) -> str:
    return ", ".join(map(repr, keys))


def host_joined(slot: Slot) -> pb.Notice:
    hello = slot.host.hello
    event = HostJoinedEvent(host=hello.host, address=hello.address, node=slot.index, ranks=[*slot.ranks])
    return event.notice(f"host {slot.host} takes {rank_list(slot.ranks)}")


def host_retired(slot: Slot, why: str) -> pb.Notice:
    return HostRetiredEvent(host=slot.host.hello.host, node=slot.index, message=why).notice(
        f"host {slot.host} is retired: {why}"
    )


def spare_joined(host: Host) -> pb.Notice:
    return SpareJoinedEvent(host=host.hello.host, address=host.hello.address).notice(f"host {host} waits as a spare")


def hosts_awaited(arrivals: str) -> pb.Notice:
    return WaitingEvent(message=arrivals).notice(f"waiting for the other hosts; {arrivals}")


def host_awaited(slot: Slot, limit: float) -> pb.Notice:
    how_long = f" up to {limit:g} s" if limit >= 0 else ""
    text = f"waiting{how_long} for a host to take {rank_list(slot.ranks)}"
    return WaitingEvent(message=text, node=slot.index, ranks=[*slot.ranks]).notice(text)


def controller_restarted(found: int, slots: int) -> pb.Notice:
    return ControllerRestartedEvent(hosts=found).notice(
        f"a new controller has learnt the job from {found} of {count(slots, 'host')}"
    )


def script_restarted(number: int, limit: int) -> pb.Notice:
    return warning(f"the script does not use rankguard's API, so all ranks start again ({number} of {limit})")


def entered_again() -> pb.Notice:
    return warning("the resilient function STARTS OVER, since it had begun no loop of the job")


def nothing_saved() -> pb.Notice:
    return warning("the resilient function ran no loop over job.steps() or job.batches(), so no checkpoint was written")


def resumed_unprotected(step: int) -> pb.Notice:
    return warning(f"the loop goes on at step {step}, but {_UNPROTECTED}")


def job_ended(
    exit_code: int, why: str, culprit: Symptom | None, goodput: float | None, ranks: Iterable[Rank], inexact: list[str]
) -> pb.Notice:
    share = "" if goodput is None or exit_code else f"; goodput {goodput:.1%}"
    cause = _cause(culprit) if culprit else ""
    event = JobEndedEvent(
        exit_code=exit_code,
        reason=f"{why}: {cause}" if cause else why,
        goodput=None if goodput is None else round(goodput, 6),
        steps_reported=sum(rank.steps_reported for rank in ranks),
        inexact=inexact or None,
    )
    caveat = f"; {not_exact(inexact)}" if inexact else ""
    return event.notice(f"job ended with exit code {exit_code}: {why}{share}{caveat}")


def _cause(culprit: Symptom) -> str:
    if culprit.fault.culprit_unknown:
        return culprit.fault.message
    return f"rank {culprit.rank.number}: {culprit.fault.message}"
