from pathlib import Path

import pytest
from event_logs import STAGES, EventLogBuilder

from rankguard.cli.eventlog.launches import launches_in
from rankguard.cli.eventlog.reader import read_log
from rankguard.errors import UsageError


def launches(*folders):
    return launches_in(read_log(folders).events)


def test_a_launch_has_its_incidents_checkpoint_and_end(tmp_path):
    builder = EventLogBuilder().launch().train(5).save().train(2).fault().recover("checkpoint", lost=2)
    (launch,) = launches(builder.train(5).end(goodput=0.8).write(tmp_path))
    (incident,) = launch.incidents
    assert [(fault.kind, fault.rank, fault.host, fault.step) for fault in incident.faults] == [("exit", 1, "node0", 7)]
    assert (incident.stages, incident.restarted, incident.recovery.steps_lost) == (STAGES, {1}, 2)
    assert incident.ended - incident.began == pytest.approx(0.2, abs=1e-5)
    assert (launch.checkpoint.step, launch.ending.exit_code, launch.ending.goodput) == (5, 0, 0.8)
    assert (launch.script, launch.world_size, launch.generation) == ("train.py", 4, 1)


def test_a_fault_in_a_recovery_belongs_to_its_incident(tmp_path):
    builder = (
        EventLogBuilder().launch().train(3).fault().add("stage", name="stop", seconds=1.0).fault("device", 2).recover()
    )
    (launch,) = launches(builder.train(1).fault("user", 0).end(1, "no retry is left").write(tmp_path))
    double, fatal = launch.incidents
    assert ([fault.rank for fault in double.faults], double.stages["stop"]) == ([1, 2], 1.04)
    assert (fatal.ended, fatal.recovery) == (None, None)


def test_a_restart_of_all_ranks_ends_the_incident_of_a_script_without_the_api(tmp_path):
    builder = EventLogBuilder().launch(2).fault().start(0).add("warning", 9).fault().start(0).end()
    (launch,) = launches(builder.write(tmp_path))
    assert [(i.ended is not None, i.recovery, len(i.faults)) for i in launch.incidents] == [(True, None, 1)] * 2


@pytest.mark.parametrize("ranks", [4, 8])
def test_launches_are_told_apart_with_or_without_an_end(tmp_path, ranks):
    builder = EventLogBuilder().launch(ranks).train(2).end(75).launch(ranks, after=5).train(2)
    builder.launch(ranks, after=5).train(2).fault().recover().launch(ranks, after=5).end()
    assert [launch.ending and launch.ending.exit_code for launch in launches(builder.write(tmp_path))] == [
        75,
        None,
        None,
        0,
    ]


@pytest.mark.parametrize("generation", [0, 1])
def test_a_host_that_comes_late_starts_no_launch(tmp_path, generation):
    builder = EventLogBuilder().launch(8).add("job_started").add("spare_joined").fault("host", 4)
    builder.add("job_started", 5, generation=0)
    builder.generation = generation
    builder.add("host_joined", host="new", ranks=[4, 5, 6, 7]).recover().add("job_started", generation=0)
    (launch,) = launches(builder.write(tmp_path))
    assert (launch.hosts[3], launch.hosts[7], launch.ending) == ("node0", "new", None)


def test_folders_merge_without_doubles_whatever_their_clocks_say(tmp_path):
    builder = EventLogBuilder().launch(8).train(3)
    for _ in range(2):
        builder.add("paused", 1, step=3).add("resumed", 1, step=3, source="pause")
    lost = builder.write(tmp_path / "lost")
    builder.fault("host", 0).recover().train(3).end()
    ahead = builder.write(tmp_path / "ahead", skew=3600)
    late = builder.write(tmp_path / "late", builder.events[-8:], skew=-50)
    merged = [event for event in read_log([lost, ahead, late, lost]).events if event.name != "job_started"]
    assert [event.name for event in merged] == [event["event"] for event in builder.events[1:]]
    assert [event.time for event in merged] == pytest.approx([event["time"] for event in builder.events[1:]], abs=1e-3)


def test_like_launches_in_two_folders_stay_two(tmp_path):
    first = EventLogBuilder().launch(8).fault().end(1).write(tmp_path / "first")
    second = EventLogBuilder(1_800_000_100).launch(8).fault().end(1).write(tmp_path / "second")
    assert [len(launch.incidents) for launch in launches(second, first)] == [1, 1]


def test_what_cannot_be_read_is_counted_and_the_rest_is_kept(tmp_path):
    path = EventLogBuilder().launch().add("from_the_future", x=[1]).add("fault", rank="one", kind=7).write(tmp_path)
    path /= "events.jsonl"
    whole = path.read_bytes()
    junk = [b"[]", b"\xff\0", b'{"time": NaN, "event": "fault"}', b"[" * 100_000, b'{"time": 1e99, "event": "x"}']
    path.write_bytes(
        b"\xef\xbb\xbf" + b"\r\n".join([*whole.splitlines(), *junk, b""]) + whole[:30] + whole + whole[:30]
    )
    log = read_log([tmp_path])
    assert (len(log.events), log.unreadable_lines) == (2 * whole.count(b"\n"), len(junk) + 1)
    (fault,) = launches_in(log.events)[0].incidents[0].faults
    assert (fault.kind, fault.rank) == ("unknown", None)


def test_a_folder_without_a_log_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"events\.jsonl: No such file"):
        read_log([tmp_path])


def test_a_log_that_the_first_release_wrote_opens_whole():
    log = read_log([Path(__file__).parents[2] / "fixtures/log_v1"])
    (launch,) = launches_in(log.events)
    (incident,) = launch.incidents
    assert (len(launch.events), log.unreadable_lines) == (16, 0)
    assert ([(fault.kind, fault.rank, fault.step) for fault in incident.faults], incident.recovery.steps_lost) == (
        [("exit", 1, 4)],
        0,
    )
    assert (launch.checkpoint.step, launch.ending.exit_code, launch.ending.goodput) == (8, 0, 0.548929)
