import itertools
import json

import pytest
from event_logs import STAGES, EventLogBuilder
from hypothesis import given, settings
from hypothesis import strategies as st

from rankguard.cli.eventlog.launches import launches_in
from rankguard.cli.eventlog.reader import LoggedEvent, read_log
from rankguard.cli.main import main
from rankguard.cli.report.labels import percent
from rankguard.cli.report.page import render
from rankguard.cli.report.tables import host_rows, incident_rows, seconds_by_use
from rankguard.cli.report.time_accounting import time_spans
from rankguard.common.quantities import format_duration


@pytest.fixture
def costs(tmp_path):
    """Of a built log: the seconds by use, and those of each incident."""

    def of(builder):
        launches = launches_in(read_log([builder.write(tmp_path)]).events)
        spans = time_spans(launches)
        uses = {use.name.lower(): round(seconds, 3) for use, seconds in seconds_by_use(spans).items()}
        return {use: s for use, s in uses.items() if s}, [round(row.cost, 3) for row in incident_rows(launches, spans)]

    return of


def test_each_second_has_one_use(costs):
    builder = EventLogBuilder().launch().add("warning", 4).train(20, every=5).fault().recover().train(10)
    builder.add("paused", step=30).add("resumed", 7, step=30, source="pause").train(10).end(after=2)
    assert costs(builder) == ({"starting": 5, "training": 40, "recovery": 0.2, "paused": 7, "ending": 2}, [0.2])


def test_steps_that_are_lost_twice_count_once_each_time(costs):
    builder = EventLogBuilder().launch().train(30, every=10).fault().recover("checkpoint", lost=13)
    builder.train(8, every=8).fault().recover("checkpoint", lost=20).train(5)
    assert costs(builder) == ({"starting": 1, "training": 10, "redone": 33, "recovery": 0.4}, [13.2, 20.2])


@pytest.mark.parametrize("noted_after", [0, 45])
def test_a_hang_costs_from_the_last_step_on_whenever_that_was_noted(costs, noted_after):
    builder = EventLogBuilder().launch().train(10, every=10).train(3, every=3)
    builder.events[-1]["time"] += noted_after
    builder.now += 60
    builder.fault("hang").recover().train(2)
    assert costs(builder) == ({"starting": 1, "training": 15, "unnoticed": 60, "recovery": 0.2}, [60.2])


def test_the_wait_for_a_host_is_told_from_the_recovery(costs):
    builder = EventLogBuilder().launch(8).train(10).fault("host", 4).add("waiting", ranks=[4, 5, 6, 7])
    builder.add("host_joined", 300, host="new", ranks=[4, 5, 6, 7]).now -= 300
    builder.recover("buddy", stages=STAGES | {"clean": 300.02})
    assert costs(builder) == ({"starting": 1, "training": 10, "waiting": 300, "recovery": 0.2}, [300.2])


def test_a_fatal_fault_is_charged_with_the_steps_that_the_next_launch_does_again(costs):
    builder = EventLogBuilder().launch().train(10).save().train(6).fault("user").end(1, after=3).launch(after=100)
    builder.step = 10
    builder.add("resumed", step=10, source="checkpoint", path="ckpt").train(10)
    assert costs(builder) == ({"starting": 2, "training": 20, "redone": 6, "ending": 3, "between": 100}, [9])


def test_a_log_with_no_progress_events_still_prices_lost_steps(costs):
    builder = EventLogBuilder().launch().train(20).fault().recover("checkpoint", lost=5).train(10).end(goodput=0.8)
    builder.events = [event for event in builder.events if event["event"] != "progress"]
    assert costs(builder) == ({"starting": 1, "training": 25, "redone": 5, "recovery": 0.2}, [5.2])


def test_hosts_share_the_cost_of_an_incident_and_the_worst_comes_first(tmp_path):
    builder = (
        EventLogBuilder().launch(12).train(1).fault("device", 9).recover().train(1).fault("exit", 8).fault("exit", 4)
    )
    launches = launches_in(read_log([builder.recover().write(tmp_path)]).events)
    hosts = host_rows(launches, incident_rows(launches, time_spans(launches)))
    assert [(host.name, host.faults.total(), host.ranks, round(host.cost, 3)) for host in hosts] == [
        ("node2", 2, {8, 9}, 0.3),
        ("node1", 1, {4}, 0.1),
        ("node0", 0, set(), 0),
    ]


NAMES = "job_started worker_started host_joined waiting progress fault stage recovered paused resumed job_ended"
NAMES += " host_left straggler checkpoint_saved warning"
KEYS = "step seconds step_seconds loss rank ranks host kind name source steps_lost world_size exit_code goodput path"
VALUES = st.sampled_from(
    [0, 1, 2, 9, -1, 0.5, 1e18, float("nan"), None, [0, "x"], "hang", "checkpoint", "stop", "\ud800"]
)
FIELDS = st.lists(VALUES, min_size=15, max_size=15).map(lambda values: dict(zip(KEYS.split(), values, strict=True)))
EVENTS = st.builds(
    LoggedEvent, st.integers(0, 30).map(float), st.sampled_from(NAMES.split()), st.integers(0, 1), FIELDS
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(EVENTS, min_size=1, max_size=25))
def test_any_events_in_any_order_give_a_page_and_an_account_without_gaps(events):
    launches = launches_in(events)
    assert all(one.began < one.ended == other.began for one, other in itertools.pairwise(time_spans(launches)))
    plot = render(launches, 0, 0).encode().partition(b'id="plot">')[2].partition(b"</script>")[0]
    assert json.loads(plot, parse_constant=pytest.fail)["ranks"] >= 0


def test_figures_are_short_and_never_round_to_nothing():
    seconds = [0, 0.0002, 0.216, 0.9999, 5.43, 59.9, 59.999, 85, 3599.9, 3660, 86399.9, 300_000]
    assert list(map(format_duration, seconds)) == [
        *("0 s", "<1 ms", "216 ms", "1 s", "5.43 s", "59.9 s", "1 min", "1 min 25 s"),
        *("1 h", "1 h 1 min", "1 d", "3 d 11 h"),
    ]
    assert list(map(percent, [0, 1e-6, 0.5, 0.99999, 1])) == ["0.0%", "<0.1%", "50.0%", ">99.9%", "100.0%"]


def test_the_page_tells_of_the_last_job_unless_all_are_asked_for(tmp_path, capsys):
    builder = EventLogBuilder().launch().fault(message="of an old job").recover().end().launch(after=9)
    builder.fault(message="of the first launch").end(1).launch(after=9).end().write(tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'report.html'}\n"
    page = (tmp_path / "report.html").read_text()
    assert ("of an old job" in page, "of the first launch" in page) == (False, True)
    assert main(["report", "--all", "-o", str(tmp_path / "all.html"), str(tmp_path / "events.jsonl")]) == 0
    assert "of an old job" in (tmp_path / "all.html").read_text()


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["missing"], "cannot read missing/events.jsonl: No such file"),
        (["empty"], "no event can be read from empty"),
        (["logs", "-o", "missing/page.html"], "cannot write missing/page.html: No such file"),
        (["logs", "-o", "logs/events.jsonl"], "would replace logs/events.jsonl"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, monkeypatch, capsys, words, problem):
    monkeypatch.chdir(tmp_path)
    EventLogBuilder().write(tmp_path / "empty")
    EventLogBuilder().launch().write(tmp_path / "logs")
    assert main(["report", *words]) == 2
    assert problem in capsys.readouterr().err
