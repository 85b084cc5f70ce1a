"""Logs that launchers share, and disks that do not answer."""

import json
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
from event_logs import EventLogBuilder
from launching import wait_for

from rankguard.cli.eventlog.launches import launches_in
from rankguard.cli.eventlog.reader import read_log
from rankguard.launcher.config.options import OutputOptions
from rankguard.launcher.logs.appenders import Appender, MergingAppender, SharedAppender
from rankguard.launcher.logs.disk_calls import DiskCalls
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.logs.log_file import BACKLOG_BYTES, LogFile
from rankguard.proto.events import JobStartedEvent


def line(name, time=1):
    return json.dumps({"time": time, "event": name, "generation": 0}).encode() + b"\n"


def names_in(path):
    return [json.loads(text)["event"] for text in path.read_text().splitlines()]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "events.jsonl"


def test_the_holder_adds_each_line_of_the_others_once(log):
    first, second, third = (MergingAppender(log, name) for name in "abc")
    first.append(line("job_started"))
    second.append(line("job_started", 2) + line("warning"))
    assert names_in(log) == ["job_started"]
    first.poll()
    second.append(line("waiting"))
    third.take_over()
    third.poll()
    third.close()
    second.append(line("host_left"))
    second.close()
    assert names_in(log) == ["job_started", "warning", "waiting", "host_left"]
    assert [event.name for event in read_log([log.parent]).events] == names_in(log)
    assert not list(log.parent.glob(".*"))


@pytest.mark.parametrize("successor_ends", [False, True])
def test_a_holder_that_was_cut_off_reaches_the_log_no_more_and_loses_nothing(log, successor_ends):
    old = MergingAppender(log, "a")
    new = MergingAppender(log, "b")
    old.append(line("before"))
    with log.open("rb") as olds_file:
        new.take_over()
        new.append(line("fault"))
        if successor_ends:
            new.close()
        old.append(line("host_left"))
        assert b"fault" not in olds_file.read()
    new.poll()
    assert names_in(log) == ["before", "fault", "host_left"]


@pytest.mark.parametrize(("holder_is_of_this_launch", "starts"), [(True, 1), (False, 2)])
def test_a_launch_starts_once_in_a_log_whose_holder_went_silent(log, holder_is_of_this_launch, starts):
    MergingAppender(log, "silent").append(line("job_started"))
    output = OutputOptions(log.parent, "worker", None, None, None, None, {}, "", shared_console=False)
    job_log = JobLog(output, "run", multi_host=True)
    job_log.event(JobStartedEvent(script="train.py", world_size=2, modes=[]), "running")
    if holder_is_of_this_launch:
        job_log.note_log_writer(False)
    job_log.note_log_writer(True)
    job_log.warn("the new holder writes")
    job_log.close()
    assert names_in(log) == ["job_started"] * starts + ["warning"]


def test_of_two_that_take_over_at_once_the_later_holds_the_log(log, monkeypatch):
    old, slow, quick = (MergingAppender(log, name) for name in "abc")
    old.append(line("before"))

    def overtake(*_):
        monkeypatch.undo()
        quick.take_over()
        quick.append(line("fault"))

    monkeypatch.setattr(shutil, "copymode", overtake)
    slow.take_over()
    slow.append(line("warning"))
    quick.append(line("recovered"))
    quick.close()
    assert names_in(log) == ["before", "fault", "recovered", "warning"]


def test_a_ranks_log_goes_on_under_its_next_host(tmp_path):
    old, new = (SharedAppender(tmp_path / "worker_1.log", name) for name in "ab")
    old.append(b"early\n")
    new.take_over()
    old.append(b"late\n")
    new.append(b"new\n")
    assert (tmp_path / "worker_1.log").read_text() == "early\nnew\n"
    assert (tmp_path / "hosts/worker_1.a.log").read_text() == "late\n"


def test_a_later_launch_appends_to_the_same_file(log):
    log.write_bytes(line("old"))
    with log.open("rb") as followed:
        for name in "ab":
            (appender := MergingAppender(log, name)).take_over()
            appender.append(line(name))
            appender.close()
        assert followed.read() == line("old") + line("a") + line("b")


def test_readers_find_what_no_holder_has_added(tmp_path):
    folder = EventLogBuilder().launch(2).train(2).write(tmp_path)
    (launch,) = launches_in(read_log([folder]).events)
    (folder / ".events.jsonl.writer").write_text("a host that died")
    ending = {"time": launch.last_heard + 5, "event": "host_left", "exit_code": 75}
    other = MergingAppender(folder / "events.jsonl", "b")
    other.append(line("job_started", launch.began + 0.5) + json.dumps(ending).encode() + b"\n")
    other.close()
    (merged,) = launches_in(read_log([folder]).events)
    assert (merged.ending.exit_code, merged.events[:-1]) == (75, launch.events)


def test_a_hung_log_holds_a_bounded_backlog_and_counts_the_rest(tmp_path):
    os.mkfifo(path := tmp_path / "log")
    overflowed = []
    chunk = b"x" * 1023 + b"\n"
    log = LogFile(Appender(path), pytest.fail, overflowed.append)
    for _ in range(count := 3 * BACKLOG_BYTES // len(chunk)):
        log.write(chunk)
    with path.open("rb") as pipe:
        kept = []
        while (text := pipe.readline()) == chunk:
            kept.append(text)
        left_out = int(re.search(rb"so ([\d,]+) bytes", pipe.readline())[1].replace(b",", b""))
    assert (text, overflowed) == (b"\n", [path])
    assert len(kept) * len(chunk) <= BACKLOG_BYTES + len(chunk)
    assert len(kept) * len(chunk) + left_out == count * len(chunk)


def test_calls_to_a_hung_disk_return_and_run_later_in_order():
    disk = DiskCalls(longest_wait=0.01)
    answers = threading.Event()
    done = []
    assert disk.read(answers.wait) is None
    disk.change(lambda: done.append(1))
    disk.change(Path("/no/such/file").unlink)
    disk.change(lambda: done.append(2))
    assert (disk.read(lambda: done.append("read")), done) == (None, [])
    answers.set()
    assert wait_for(lambda: disk.read(done.copy)) == [1, 2]
