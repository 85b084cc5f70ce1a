"""Builds the overview that `rankguard status` and the metrics show. It only reads."""

from collections import defaultdict
from itertools import islice

from rankguard.faults.phrases import rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank, RankStatus
from rankguard.supervisor.detect.hangs import reports_waiting
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.state_machine import JobState

# These words are public. They are coarser than JobState, and say what an operator needs to know.
JOB_STATES = (
    "joining",
    "starting",
    "training",
    "running",
    "paused",
    "recovering",
    "waiting_for_host",
    "taking_over",
    "ending",
)
RANK_STATES = {
    RankStatus.NO_PROCESS: "unstarted",
    RankStatus.ORDERED: "starting",
    RankStatus.BOOTING: "running",
    RankStatus.READY: "ready",
    RankStatus.WORKING: "working",
    RankStatus.STOPPING: "stopping",
    RankStatus.EXITED: "exited",
    RankStatus.NO_HOST: "absent",
}
# The gravest first.
ANOMALIES = ("no_host", "died", "host_silent", "in_debugger", "frozen", "awaited", "straggler", "faulted")
MOST_STRAGGLERS = 8
_NOTICEABLE_SECONDS = 2.0
_STEPS_OF_A_STALL = 3


def describe(job: JobContext, epoch: float, most_ranks: int, paused: bool) -> pb.Overview:
    """`epoch` turns the core's time into Unix time."""
    hosts = job.hosts
    state, detail = _public_state(job, paused)
    overview = pb.Overview(state=state, detail=detail, time=epoch + job.now, job=job.spec)
    overview.missing_hosts = len(hosts.vacant_slots)
    overview.spare_hosts = len(hosts.waiting) if hosts.slots else 0
    overview.working_hosts = len(hosts.attached) - overview.spare_hosts
    if job.ranks:
        _add_progress(overview, job, epoch)
        _add_ranks(overview, job, most_ranks)
    return overview


def _public_state(job: JobContext, paused: bool) -> tuple[str, str]:
    """One of JOB_STATES, and a detail."""
    if job.state is JobState.TAKING_OVER:
        return "taking_over", ""
    if job.state is JobState.JOINING:
        return "joining", job.hosts.arrivals() if job.hosts.attached else "no host has come"
    if end := job.pending_end or job.requested_stop:
        return "ending", end.reason
    if job.is_ending:
        return "ending", "the resilient function has returned" if job.was_released else ""
    if vacant := job.hosts.vacant_slots:
        return "waiting_for_host", f"to take {rank_list(rank for slot in vacant for rank in slot.ranks)}"
    if debugged := [rank.number for rank in job.ranks.values() if rank.in_debugger]:
        return "paused", f"for the debugger in {rank_list(debugged)}"
    if job.incident_began is not None:
        return "recovering", f"for {job.now - job.incident_began:.0f} s"
    if job.state is JobState.RUNNING_WITHOUT_API:
        return "running", "the script does not use rankguard's API, so its steps are not known"
    if job.has_group and not (job.training_began or job.has_looped):
        return "running", "the resilient function has begun no loop of the job, so its steps are not known"
    if paused:
        return "paused", ""
    return "training" if job.training_began else "starting", ""


def _add_progress(overview: pb.Overview, job: JobContext, epoch: float) -> None:
    overview.generation = job.generation
    overview.incident_history.CopyFrom(job.incident_history.shifted_by(epoch))
    if step_stats := job.step_stats.recent(epoch):
        overview.step_stats.CopyFrom(step_stats)
    if not job.knows_step:
        return
    overview.step = job.committed_steps
    overview.elapsed_seconds = job.goodput.elapsed(job.now)
    if (goodput := job.goodput.share_so_far(job.now)) is not None:
        overview.goodput = goodput
        # Rounded, since Prometheus takes the least fall of a counter for a reset.
        overview.lost_seconds = round(overview.elapsed_seconds * (1 - goodput), 3)


def _add_ranks(overview: pb.Overview, job: JobContext, most_ranks: int) -> None:
    slowdowns = job.periodic_checks.slowdowns() if overview.state == "training" else {}
    for number in sorted(slowdowns, key=lambda number: -slowdowns[number])[:MOST_STRAGGLERS]:
        overview.stragglers.add(rank=number, host=job.ranks[number].host, slowdown=slowdowns[number])

    minor_anomalies = (  # a later one outranks an earlier one
        dict.fromkeys(overview.incident_history.rank_faults, "faulted")
        | dict.fromkeys(slowdowns, "straggler")
        | dict.fromkeys(_awaited_ranks(job, overview.step_stats.step_seconds), "awaited")
    )
    groups: dict[tuple[str, RankStatus], list[int]] = defaultdict(list)
    for rank in job.ranks.values():
        anomaly = _grave_anomaly(job, rank) or minor_anomalies.get(rank.number, "")
        groups[anomaly, rank.status].append(rank.number)
    gravest_first = (*ANOMALIES, "")
    for anomaly, status in sorted(groups, key=lambda key: (gravest_first.index(key[0]), len(groups[key]))):
        overview.rank_groups.add(state=RANK_STATES[status], anomaly=anomaly, ranks=groups[anomaly, status])
    for number in islice((number for group in overview.rank_groups for number in group.ranks), most_ranks):
        _add_row(overview, job.ranks[number])


def _awaited_ranks(job: JobContext, step_seconds: float) -> list[int]:
    """Those that the others have been waiting for."""
    ranks = job.ranks.values()
    long_ago = job.now - _NOTICEABLE_SECONDS
    if job.waits_for_ranks and any(rank.status is RankStatus.READY and rank.status_since < long_ago for rank in ranks):
        return [rank.number for rank in ranks if rank.status is not RankStatus.READY]
    stalled_since = min(long_ago, job.now - _STEPS_OF_A_STALL * step_seconds)
    if job.has_group and all(rank.progress_at < stalled_since for rank in ranks):
        busy = [rank.number for rank in ranks if not reports_waiting(rank.health)]
        return busy if len(busy) < len(ranks) else []
    return []


def _grave_anomaly(job: JobContext, rank: Rank) -> str:
    if rank.status is RankStatus.NO_HOST:
        return "no_host"
    if rank.status is RankStatus.EXITED and rank.exit_code:
        return "died"
    if max(rank.health_at, rank.status_since) < job.now - _NOTICEABLE_SECONDS:
        return "host_silent"
    if rank.in_debugger:
        return "in_debugger"
    if rank.frozen and rank.in_function and (job.waits_for_ranks or job.has_group):
        return "frozen"
    return ""


def _add_row(overview: pb.Overview, rank: Rank) -> None:
    health = rank.health
    row = overview.ranks.add(rank=rank.number, host=rank.host)
    if rank.in_function:
        row.phase = health.phase
        if overview.HasField("step"):
            row.step = health.step
    if health.samples:
        row.busy = health.working_samples / health.samples
