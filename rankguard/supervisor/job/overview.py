"""How the job stands, as an operator is told. It only reads."""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice

from rankguard.faults.phrases import rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank, Status
from rankguard.supervisor.detect.hangs import says_it_waits
from rankguard.supervisor.job.state import JobState, State

JOB_STATES = (
    *("joining", "starting", "training", "running", "paused"),
    *("recovering", "waiting_for_host", "taking_over", "ending"),
)
RANK_STATES = {
    Status.VACANT: "unstarted",
    Status.ORDERED: "starting",
    Status.BOOTING: "running",
    Status.READY: "ready",
    Status.WORKING: "working",
    Status.STOPPING: "stopping",
    Status.EXITED: "exited",
    Status.ABSENT: "absent",
}
ANOMALIES = ("no_host", "died", "host_silent", "frozen", "awaited", "straggler", "faulted")  # the gravest first
MOST_STRAGGLERS = 8
_NOTICEABLE_SECONDS = 2.0
_STEPS_OF_A_STALL = 3


def describe(run: JobState, epoch: float, most_ranks: int, paused: bool, taking_over: bool) -> pb.Overview:
    """`epoch` turns the core's time into Unix time."""
    hosts = run.hosts
    state, detail = ("taking_over", "") if taking_over else _state_of(run, paused)
    overview = pb.Overview(state=state, detail=detail, time=epoch + run.now, job=run.job)
    overview.missing_hosts = len(hosts.vacant_slots)
    overview.spare_hosts = len(hosts.waiting) if hosts.slots else 0
    overview.working_hosts = len(hosts.attached) - overview.spare_hosts
    if not run.ranks:
        return overview
    overview.MergeFrom(
        pb.Overview(incident_history=run.incident_history.moved_by(epoch), step_stats=run.step_stats.lately(epoch))
    )
    overview.generation = run.generation
    if run.knows_step:
        overview.step = run.committed_steps
        overview.elapsed_seconds, goodput = run.step_stats.account(run.now)
        if goodput is not None:
            overview.goodput = goodput
            # Rounded, since Prometheus takes the least fall of a counter for a reset.
            overview.lost_seconds = round(overview.elapsed_seconds * (1 - goodput), 3)
    slowdowns = run.watch.slowdowns() if state == "training" else {}
    for number in sorted(slowdowns, key=lambda number: -slowdowns[number])[:MOST_STRAGGLERS]:
        overview.stragglers.add(rank=number, host=run.ranks[number].host, slowdown=slowdowns[number])
    anomaly_of = _judge(run, overview, slowdowns)
    rank_groups: dict[tuple[str, Status], list[int]] = defaultdict(list)
    for rank in run.ranks.values():
        rank_groups[anomaly_of(rank), rank.status].append(rank.number)
    for anomaly, status in sorted(rank_groups, key=lambda key: ((*ANOMALIES, "").index(key[0]), len(rank_groups[key]))):
        overview.rank_groups.add(state=RANK_STATES[status], anomaly=anomaly, ranks=rank_groups[anomaly, status])
    for number in islice((number for rank_group in overview.rank_groups for number in rank_group.ranks), most_ranks):
        _add_row(overview, run.ranks[number])
    return overview


def _state_of(run: JobState, paused: bool) -> tuple[str, str]:
    if run.state is State.JOINING:
        return "joining", run.hosts.roll() if run.hosts.attached else "no host has come"
    if ending := run.ending or run.stop:
        return "ending", ending.reason
    if run.is_ending:
        return "ending", "the resilient function has returned" * run.released
    if host_replacement := run.hosts.vacant_slots:
        return "waiting_for_host", f"to take {rank_list(rank for slot in host_replacement for rank in slot.ranks)}"
    if run.incident_began is not None:
        return "recovering", f"for {run.now - run.incident_began:.0f} s"
    if not run.job.uses_api:
        return "running", "the script does not use rankguard's API, so its steps are not known"
    if run.state is State.WORKING and not (run.begun or run.has_looped):
        return "running", "the resilient function has begun no loop of the job, so its steps are not known"
    return ("paused" if paused else "training" if run.begun else "starting"), ""


def _judge(run: JobState, overview: pb.Overview, slowdowns: dict[int, float]) -> Callable[[Rank], str]:
    ranks, faulted, long_ago = (
        run.ranks.values(),
        set(overview.incident_history.rank_faults),
        run.now - _NOTICEABLE_SECONDS,
    )
    at_work = run.state in (State.GATHERING, State.WORKING)
    awaited: set[int] = set()
    if run.state is State.GATHERING and any(rank.status is Status.READY and rank.since < long_ago for rank in ranks):
        awaited = {rank.number for rank in ranks if rank.status is not Status.READY}
    elif run.state is State.WORKING:
        lately = min(long_ago, run.now - _STEPS_OF_A_STALL * overview.step_stats.step_seconds)
        if all(rank.moved < lately for rank in ranks):
            busy = {rank.number for rank in ranks if not says_it_waits(rank.health)}
            awaited = busy if len(busy) < len(ranks) else set()

    def anomaly_of(rank: Rank) -> str:
        if rank.status is Status.ABSENT:
            return "no_host"
        if rank.status is Status.EXITED and rank.exit_code:
            return "died"
        if rank.looked < long_ago and rank.since < long_ago:
            return "host_silent"
        if at_work and rank.frozen and rank.status in (Status.WORKING, Status.STOPPING):
            return "frozen"
        if rank.number in awaited:
            return "awaited"
        return "straggler" if rank.number in slowdowns else "faulted" if rank.number in faulted else ""

    return anomaly_of


def _add_row(overview: pb.Overview, rank: Rank) -> None:
    row, health = overview.ranks.add(rank=rank.number, host=rank.host), rank.health
    if rank.status in (Status.WORKING, Status.STOPPING):
        row.phase = health.phase
        if overview.HasField("step"):
            row.step = health.step
    if health.samples:
        row.busy = health.working_samples / health.samples
