"""What the pure core tells of a job: its events on progress, its overview, and the metrics made from that."""

import json

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from supervisor.player import Player

from rankguard.cli.status.from_controller import from_overview
from rankguard.cli.status.screen import lines_of
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import MAX_RANKS, PROTOCOL
from rankguard.supervisor.cluster.outbox import Outbox
from rankguard.supervisor.job.goodput import Goodput
from rankguard.supervisor.job.incident_history import MOST_CULPRITS, IncidentRecorder
from rankguard.supervisor.job.step_stats import StepTracker
from rankguard.supervisor.service.metrics import metrics_of

EPOCH = 1_800_000_000.0


def played(*lines, player=None):
    player = player or Player()
    for line in lines:
        player.play(line)
    return player


def status_of(player, rows=MAX_RANKS):
    return from_overview(player.core.describe(EPOCH, rows), with_stacks=False)


def anomalies(player):
    return [(group.unusual, group.ranks) for group in status_of(player).groups if group.unusual]


def samples_of(player):
    class Collector:
        def collect(self):
            return metrics_of(player.core.describe(EPOCH))

    families = text_string_to_metric_families(generate_latest(Collector()).decode())
    return {(s.name.removeprefix("rankguard_"), *s.labels.values()): s.value for f in families for s in f.samples}


def progress_in(orders):
    return [json.loads(order.notice.fields_json) for order in orders if order.notice.event == "progress"]


def test_progress_has_the_means_since_the_last_and_no_loss_that_is_not_finite():
    step_stats = StepTracker(outbox := Outbox(), Goodput())
    for values in ([1.0, 3.0], [], [1.0, float("nan")], [float("inf")], [5.0]):
        step_stats.note([pb.StepReport(step=7 + n, seconds=n + 1, value=value) for n, value in enumerate(values)], 0)
        step_stats.announce(0)
    told = [(event["step"], event["step_seconds"], event["loss"]) for event in progress_in(outbox.take())]
    assert told == [(9, 1.5, 2.0), (9, 1.5, None), (8, 1, None), (8, 1, 5.0)]


def test_progress_comes_at_every_tick_at_first_and_once_a_minute_in_the_end():
    (goodput := Goodput()).resume(0)
    step_stats = StepTracker(Outbox(), goodput)
    times = []
    for tick in range(1, 4 * 7200):
        step_stats.note([pb.StepReport(step=tick)], now := tick / 4)
        if step_stats.is_due(now):
            step_stats.announce(now)
            times.append(now)
    assert times[19] == 5 and times[-1] - times[-2] == 60 and len(times) < 400


def test_progress_is_written_before_a_fault_and_the_end_and_counts_each_step_once():
    player = played("job ranks=4", "wait 1s", "train to step 5", "rank 1 exits SIGKILL")
    assert [event["step"] for event in progress_in(player.orders)] == [5]
    played("recover", "train to step 9", "signal SIGINT", player=player)
    assert [event["step"] for event in progress_in(player.orders)] == [9]
    assert samples_of(player)["step_duration_seconds_count",] == 9


def test_with_many_hosts_progress_goes_to_one_host_and_with_no_controller_state():
    hosts = ",".join(f"h{n}" for n in range(70))
    player = played(f"job ranks=70 hosts={hosts}", "wait 1s", "train to step 5", "wait 1s")
    assert [(order.notice.event, order.agents) for order in player.orders if not order.HasField("actions")] == [
        ("progress", ["h0"])
    ]


def test_the_state_follows_the_job():
    player = Player()
    for line, state in [
        ("launch ranks=4 hosts=- ending=full", "joining"),
        ("host a comes", "joining"),
        ("host b comes", "starting"),
        ("job ranks=4 hosts=a,b ending=full", "training"),
        ("train to step 5", "training"),
        ("rank 1 exits SIGKILL", "recovering"),
        ("recover", "training"),
        ("command pause", "training"),
        ("ranks 0,1,2,3 pause", "paused"),
        ("command resume", "training"),
        ("controller restarts missing=b", "taking_over"),
        ("host b returns", "training"),
        ("host b closes", "waiting_for_host"),
        ("signal SIGTERM grace=30 on=a", "ending"),
        ("launch ranks=2 api=no", "running"),
    ]:
        assert (line, status_of(played(line, player=player)).state) == (line, state)
        assert [key[1] for key, on in samples_of(player).items() if key[0] == "job_state" and on] == [state]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["idle 5s"], []),
        (["ranks 0,1,3 show VOTE", "wait 1s"], []),
        (["ranks 0,1,3 show VOTE", "idle 3s"], [("awaited", [2])]),
        (["idle 2s silent=1"], [("frozen", [1])]),
        (["host b vanishes", "wait 2.2s"], [("host_silent", [2, 3])]),
        (["rank 1 exits SIGKILL", "recover"], [("faulted", [1])]),
        (["rank 1 exits SIGKILL", "recover", "host b closes"], [("no_host", [2, 3]), ("faulted", [1])]),
        (
            ["rank 0 raises RuntimeError: UCEError", "ranks 0,1,2,3 halt", "ranks 0,1,2 clean", "idle 3s"],
            [("awaited", [3]), ("faulted", [0])],
        ),
    ],
)
def test_unusual_ranks(lines, expected):
    assert anomalies(played("job ranks=4 hosts=a,b", "train to step 5", *lines)) == expected


def test_a_straggler_is_one_only_while_it_is_slow():
    player = played("job ranks=3")

    def train(windows, share):
        for _ in range(windows):
            player.step += 5
            for rank, known in player.core.job.ranks.items():
                working = known.health.working_samples + (share if rank == 1 else 20)
                player.health(rank, samples=known.health.samples + 100, working_samples=working)
            player.play("wait 1s")

    train(3, share=80)
    assert anomalies(player) == [("straggler", [1])]
    assert samples_of(player)["straggler_slowdown_ratio", "host", "1"] == 4
    train(1, share=20)
    assert anomalies(player) == []


def test_the_time_of_a_hang_is_lost():
    player = played(
        "job ranks=2 hang=10", "idle 9s", "train to step 5", "idle 11s", "probed r0=wait+in_collective r1=load"
    )
    job_status = status_of(played("recover", player=player))
    assert (job_status.faults, job_status.training_seconds, job_status.lost_seconds) == ({"hang": 1}, 20, 11)


def test_a_new_controller_has_no_counter_until_it_has_them_all():
    player = played("job ranks=4 hosts=a,b", "train to step 5", "wait 1s", "rank 3 exits SIGKILL", "wait 1s", "recover")
    before = samples_of(played("train to step 9", "checkpoint", player=player))
    assert before["faults_total", "exit"] == before["host_faults_total", "b"] == before["lost_seconds_total",] == 1
    assert [before["recovery_duration_seconds_bucket", bound] for bound in ("0.5", "1.0", "+Inf")] == [0, 1, 1]
    assert before["checkpoint_step",] == 9 and before["checkpoint_timestamp_seconds",] == EPOCH + 2
    incidents = status_of(player).incidents

    played("controller restarts missing=b", player=player)
    assert {key[0] for key in samples_of(player)} == {"job_state", "hosts"}
    after = samples_of(played("host b returns", player=player))
    changed = {key[0]: after.get(key) for key in before if after.get(key) != before[key]}
    assert changed == {"controller_restarts_total": 1, "step_duration_seconds_count": 0, "loss": None}
    assert status_of(player).incidents == incidents


def test_a_failed_checkpoint_counts_once_and_shows_until_the_next_is_saved():
    player = played("job ranks=2", "train to step 5", "checkpoint error=full", "checkpoint error=full")
    assert (samples_of(player)["checkpoints_total", "failed"], status_of(player).failed_checkpoint_step) == (1, 5)
    job_status = status_of(played("train to step 6", "checkpoint", player=player))
    assert (job_status.failed_checkpoint_step, job_status.checkpoint.step) == (None, 6)


def test_a_restart_of_all_ranks_ends_an_incident():
    job_status = status_of(played("launch ranks=2 api=no max_restarts=1", "rank 1 exits SIGKILL"))
    assert [(incident.rank, incident.source) for incident in job_status.incidents] == [(1, "restart")]


def test_the_incident_history_stays_small_and_keeps_the_worst_host():
    incident_history = IncidentRecorder()
    for rank in [7, 7, *range(1000)]:
        fault = {"kind": "exit", "rank": rank, "host": f"node{rank}", "step": 1, "message": "x" * 5000}
        for event, fields in (
            ("fault", fault),
            (
                "recovered",
                {"source": "own", "seconds": 1, "steps_lost": 0, "step": 1, "setup_seconds": 0, "exact": True},
            ),
        ):
            incident_history.note_order(pb.Order(notice=pb.Notice(event=event, fields_json=json.dumps(fields))), 0)
    record = incident_history.shifted_by(0)
    assert (record.faults["exit"], record.host_faults["node7"], len(record.host_faults)) == (1002, 3, MOST_CULPRITS)
    assert record.ByteSize() < 4000


def test_8192_ranks_fit_one_screen_and_add_no_series():
    def job(hosts):
        player = Player()
        spec = pb.JobSpec(world_size=8 * hosts, uses_api=True, modes=["ARF"], host_seconds=2.5)

        def report(rank, **body):
            said = pb.Report(rank=rank, generation=player.core.job.generation, **body)
            return player.core.handle(pb.AgentMessage(report=said), 0, str(rank // 8))

        for node in range(hosts):
            hello = pb.Hello(protocol=PROTOCOL, agent=str(node), host=f"node{node}", node=node, size=8, job=spec)
            player.core.handle(pb.AgentMessage(hello=hello), 0, str(node))
        for rank in range(8 * hosts):
            report(rank, started={})
            orders = report(rank, ready={})
        while list_saved := next((order.list_saved for order in orders if order.HasField("list_saved")), None):
            for node in range(hosts):
                orders = player.core.handle(pb.AgentMessage(saved_list={"serial": list_saved.serial}), 0, str(node))
        for rank in range(8 * hosts):
            report(rank, stage_done={"stage": pb.RESUME})
        report(8 * hosts - 5, exited=pb.Exited(code=-9, fault=pb.Fault(kind="exit", message="was killed")))
        return player

    large = job(1024)
    lines = [line.plain for line in lines_of(status_of(large, rows=12), 0)]
    first = next(index for index, line in enumerate(lines) if line.startswith("Rank")) + 1
    assert lines[first].split() == ["8187", "node1023", "starting", "had", "1", "fault"]
    assert lines[-1] == "and ranks 11-8186, 8188-8191 (8,180): stopping" and len(lines) < 26
    assert len(samples_of(large)) == len(samples_of(job(2))) < 100
