"""`rankguard status` on the log of a job that no longer runs."""

import fcntl
import json

import pytest
from event_logs import EventLogBuilder

from rankguard.cli.main import main


@pytest.fixture
def status(tmp_path, capsys):
    def run(log, *words):
        assert main(["status", str(log.write(tmp_path) if isinstance(log, EventLogBuilder) else log), *words]) == 0
        said = capsys.readouterr().out
        return json.loads(said) if "--json" in words else said

    return run


def eventful():
    log = EventLogBuilder().launch().train(100, 0.5, every=10).save().train(20, 0.5).fault(rank=2)
    return log.recover("checkpoint", lost=20).train(5, 0.25, loss=lambda _: 1.5)


def test_an_ended_job_at_a_glance(status, monkeypatch):
    log = eventful().end(75, "the launcher got SIGTERM", goodput=0.8125)
    monkeypatch.setattr("time.time", lambda: log.now + 7200)
    lines = status(log, "--ranks=2").splitlines()
    assert lines.pop(2).endswith(", 2 h ago")
    assert lines == [
        "STOPPED with exit code 75: the launcher got SIGTERM",
        "Job         train.py, 4 ranks",
        "Generation  1",
        "Step        105, 250 ms each; loss 1.5",
        "Goodput     81.2%",
        "Checkpoint  step 100, 2 h ago, in ckpt/step_00000100",
        "Faults      1 exit; 200 ms in recoveries, 20 steps lost",
        "",
        "Incident  Fault  Culprit          Step  Outcome                            Cause",
        "2 h ago   exit   rank 2 on node0  120   200 ms, checkpoint, 20 steps lost  was killed by SIGKILL",
        "",
        "Rank  Host   Note",
        "2     node0  had 1 fault",
        "0     node0",
        "and ranks 1, 3: nothing unusual",
    ]


@pytest.mark.parametrize(("code", "state"), [(0, "finished"), (1, "failed"), (75, "stopped"), (130, "interrupted")])
def test_the_last_launch_counts(status, code, state):
    job_status = status(eventful().end(1).launch(after=5).end(code), "--json")
    assert (job_status["state"], job_status["exit_code"], job_status["faults"], job_status["step"]) == (
        state,
        code,
        {},
        None,
    )


def test_a_log_that_is_cut_off_in_a_recovery(status, tmp_path):
    log = eventful()
    log.step += 3
    events = log.fault("device", rank=0).write(tmp_path) / "events.jsonl"
    events.write_bytes(b"\xef\xbb\xbf" + events.read_bytes().replace(b"\n", b"\r\n") + b'{"time": 18000')
    job_status = status(tmp_path, "--json", "--watch")
    assert (job_status["state"], job_status["exit_code"], job_status["step"]) == ("killed", None, 108)
    assert [incident["source"] for incident in job_status["incidents"]] == ["checkpoint", None]


def test_a_checkpoint_that_failed_last_is_told(status):
    log = eventful().add("checkpoint_failed", 1, step=105, message="full")
    assert "step 105 was NOT saved; before that, step 100" in status(log)
    assert "NOT" not in status(log.train(1).save())


def test_a_workers_output_is_never_markup(status, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    words = "[bold]:smile:[/nope]\x1b[2J\nrank 9\udc80"
    said = status(EventLogBuilder().launch(script=words).train(1).fault(message=words).end(1, words))
    assert said.count(r"[bold]:smile:[/nope]\x1b[2J\nrank 9\udc80") == 3 and "\x1b[2J" not in said


def test_fields_of_the_wrong_type_give_no_traceback(status):
    for wrong in (None, "x", -1, [], 1e300, float("nan")):
        log = eventful().add("straggler", rank=1, slowdown=2).add("checkpoint_failed", step=1).end(goodput=1)
        for event in log.events:
            event.update(dict.fromkeys(event.keys() - {"time", "event"}, wrong))
        assert status(log).startswith("FAILED")
        json.dumps(status(log, "--json"), allow_nan=False)


def test_8192_ranks_fit_one_screen_and_all_can_be_listed(status):
    log = EventLogBuilder().launch(ranks=8192, per_host=8).train(3)
    for rank in (*range(100, 8000, 100), 5000):
        log.fault(rank=rank).recover()
    lines = status(log.end()).splitlines()
    assert len(lines) < 40 and lines[-14].split() == ["5000", "node625", "had", "2", "faults"]
    assert len(status(log, "--ranks=all").splitlines()) > 8192 == len(status(log, "--json")["ranks"])


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["nowhere/x"], 2, "neither a job's log folder nor HOST:PORT"),
        (["~nobody-at-all/" + "x" * 300], 2, "neither a job's log folder nor HOST:PORT"),
        (["."], 2, "cannot read events.jsonl: No such file"),
        (["empty"], 1, "has no events"),
        (["logs", "--ranks=-1"], 2, "--ranks=-1 is not a whole number"),
        (["logs", "--interval=0"], 2, "--interval is below"),
        (["logs", "--timeout=soon"], 2, "--timeout"),
        (["logs", "--stacks"], 1, "--stacks needs a job whose controller answers"),
    ],
)
def test_wrong_input_is_named(tmp_path, monkeypatch, capsys, words, code, cause):
    monkeypatch.chdir(tmp_path)
    eventful().write(tmp_path / "logs")
    EventLogBuilder().write(tmp_path / "empty")
    assert main(["status", *words]) == code
    assert cause in capsys.readouterr().err


def test_a_launcher_that_has_written_no_event_yet_is_joining(tmp_path, capsys):
    EventLogBuilder().write(tmp_path)
    with (tmp_path / ".node1.address").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert main(["status", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("JOINING")
