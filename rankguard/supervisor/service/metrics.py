"""The job's overview as Prometheus metrics. Their number does not grow with the ranks or the hosts."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.metadata import version
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from rankguard.errors import UsageError
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import endpoint_of
from rankguard.proto.enum_names import STAGE_NAMES
from rankguard.supervisor.job.incident_history import RECOVERY_BOUNDS
from rankguard.supervisor.job.overview import ANOMALIES, JOB_STATES, RANK_STATES

# Each series is there from the start, or rate() would miss its first event.
_SOURCES = ("own", "replica", "snapshot", "buddy", "checkpoint", "scratch", "restart")
_STAGES = tuple(STAGE_NAMES.values())
_VERSION = version("rankguard")
_TIMEOUT_SECONDS = 10.0


def serve_metrics(address: str, port: int, overview: Callable[[], pb.Overview]) -> None:
    """Until the process ends. Threads serve them, and call `overview` in the running loop."""
    registry = CollectorRegistry()
    registry.register(_JobCollector(overview))
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, address, registry)
    except (OSError, UnicodeError) as error:
        problem = getattr(error, "strerror", error)
        raise UsageError(
            f"cannot serve metrics on {endpoint_of(address, port)} (--metrics_addr, --metrics_port): {problem}"
        ) from None


class _JobCollector(Collector):
    def __init__(self, overview: Callable[[], pb.Overview]) -> None:
        self._overview = overview
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        async def ask() -> pb.Overview:
            return self._overview()

        return metrics_of(asyncio.run_coroutine_threadsafe(ask(), self._loop).result(_TIMEOUT_SECONDS))


def metrics_of(overview: pb.Overview) -> Iterator[Metric]:
    states = _from_zero(JOB_STATES, {overview.state: 1})
    yield _gauges("job_state", "1 for the state that the job is in.", "state", states)
    hosts = {"working": overview.working_hosts, "spare": overview.spare_hosts, "missing": overview.missing_hosts}
    yield _gauges("hosts", "Hosts that have ranks, wait as spares, or are lost and not yet replaced.", "role", hosts)
    # A controller that has yet to learn the job gives no counter: a 0 would read as a reset, and count all twice.
    if overview.HasField("incident_history"):
        yield InfoMetricFamily("rankguard_job", "What runs.", {"task": overview.job.task, "version": _VERSION})
        yield from _progress(overview)
        yield from _ranks(overview)
        yield from _faults(overview.incident_history)
        yield from _saves(overview.incident_history)


def _progress(overview: pb.Overview) -> Iterator[Metric]:
    step_stats = overview.step_stats
    yield _gauge("generation", "The number of the process group, which rises with each recovery.", overview.generation)
    if not overview.HasField("step"):
        return
    yield _gauge("step", "Steps done. It falls when the job goes back to saved state.", overview.step)
    yield SummaryMetricFamily(
        "rankguard_step_duration_seconds", "Time of a step.", step_stats.steps, step_stats.seconds
    )
    yield _counter("training_seconds", "Time since the first step began.", overview.elapsed_seconds)
    if overview.HasField("goodput"):
        lost = overview.lost_seconds
        yield _counter("lost_seconds", "Of that, the time in recoveries, hangs, pauses and undone steps.", lost)
        yield _gauge("goodput_ratio", "The share of the training time that was not lost.", overview.goodput)
        yield _counter(
            "lost_steps", "Steps that were undone by going back to saved state.", overview.incident_history.steps_lost
        )
    if step_stats.HasField("loss"):
        yield _gauge("loss", "The first scalar passed to update(), as a mean of the last steps.", step_stats.loss)


def _ranks(overview: pb.Overview) -> Iterator[Metric]:
    states: Counter[str] = Counter()
    anomalies: Counter[str] = Counter()
    for rank_group in overview.rank_groups:
        states[rank_group.state] += len(rank_group.ranks)
        anomalies[rank_group.anomaly] += len(rank_group.ranks)
    del anomalies[""]
    yield _gauges("ranks", "Ranks in each state.", "state", _from_zero(RANK_STATES.values(), states))
    yield _gauges("unusual_ranks", "Ranks that stand out, by reason.", "reason", _from_zero(ANOMALIES, anomalies))
    text = "A straggler's own work in a step, over the others'. Only the slowest few are listed."
    slowdowns = GaugeMetricFamily("rankguard_straggler_slowdown_ratio", text, labels=["rank", "host"])
    for straggler in overview.stragglers:
        slowdowns.add_metric([str(straggler.rank), straggler.host], straggler.slowdown)
    yield slowdowns


def _faults(history: pb.IncidentHistory) -> Iterator[Metric]:
    yield _counters("faults", "Faults, one for each culprit.", "kind", _from_zero(sorted(FaultKind), history.faults))
    yield _counters("host_faults", "Faults of the hosts that have had the most.", "host", history.host_faults)
    sources = _from_zero(_SOURCES, history.recoveries)
    stages = _from_zero(_STAGES, history.stage_seconds)
    yield _counters("recoveries", "Recoveries, by where the state came from.", "source", sources)
    yield _counters("recovery_stage_seconds", "Time in each stage of the recoveries.", "stage", stages)
    bounds = [*map(str, RECOVERY_BOUNDS), "+Inf"]
    counts = accumulate(history.recoveries_by_bound.get(index, 0) for index in range(len(bounds)))
    yield HistogramMetricFamily(
        "rankguard_recovery_duration_seconds",
        "Time from noticing a fault until all ranks train again.",
        buckets=list(zip(bounds, counts, strict=True)),
        sum_value=history.recovery_seconds,
    )
    yield _counter("skipped_batches", "Batches skipped for giving a bad result every time.", history.skipped_batches)
    yield _counter("controller_restarts", "Times that a new controller took over.", history.controller_restarts)


def _saves(history: pb.IncidentHistory) -> Iterator[Metric]:
    outcomes = {"saved": history.checkpoints, "failed": history.failed_checkpoints}
    yield _counters("checkpoints", "Checkpoints that were saved, and that failed.", "outcome", outcomes)
    yield _gauge("checkpoint_failing", "1 if the last attempt failed.", history.HasField("failed_step"))
    if history.HasField("snapshot"):
        yield _gauge("snapshot_step", "Steps done in the last snapshot.", history.snapshot.step)
    if history.HasField("checkpoint"):
        yield _gauge("checkpoint_step", "Steps done in the last checkpoint.", history.checkpoint.step)
    if history.checkpoint.HasField("time"):
        yield _gauge("checkpoint_timestamp_seconds", "When it was saved.", round(history.checkpoint.time, 1))
        yield _gauge("checkpoint_duration_seconds", "How long it took in the background.", history.checkpoint.seconds)


def _from_zero(keys: Iterable[str], values: Mapping[str, float]) -> dict[str, float]:
    return {**dict.fromkeys(keys, 0), **values}


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"rankguard_{name}", text, value)


def _counter(name: str, text: str, value: float) -> Metric:
    return CounterMetricFamily(f"rankguard_{name}", text, value)


def _gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"rankguard_{name}", text, labels=[label]), values)


def _counters(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _filled(CounterMetricFamily(f"rankguard_{name}", text, labels=[label]), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for key in sorted(values):
        family.add_metric([key], values[key])
    return family
