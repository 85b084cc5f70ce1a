"""Why a process ended, from what it left behind."""

import json
import signal

import pytest

from rankguard.faults.exits import from_exit, from_last_output
from rankguard.launcher.logs.error_file import read_record
from rankguard.launcher.system import oom

TRACEBACK = ["Traceback (most recent call last):", '  File "t.py", line 1, in <module>', "    retry_on(UCEError)"]
LOGGED = "exited with code 1, after printing: loss is NaN"
DUMP = ["Fatal Python error: Aborted", "Thread 0x1 (most recent call first):", '  File "other.py", line 9 in wait']
DUMP += ["Current thread 0x2 (most recent call first):", '  File "t.py", line 3 in step', "Extension modules: a, b"]


@pytest.mark.parametrize(
    ("code", "stderr", "kind", "message"),
    [
        (1, [*TRACEBACK, "KeyError: 'a'", "[W1225 1:2 x.cpp:3] Warning: group not destroyed"], "user", "KeyError: 'a'"),
        (3, [*(f"[rank1]: {line}" for line in [*TRACEBACK, "KeyError: 'a'"]), "bye"], "user", "KeyError: 'a'"),
        (1, [*TRACEBACK, "KeyError: 'a'", "Exception ignored in: x", *TRACEBACK, "OSError"], "user", "KeyError: 'a'"),
        (
            1,
            [*TRACEBACK, "MemoryError", "The above exception was the direct cause:", *TRACEBACK, "OSError: save"],
            "memory",
            "OSError: save",
        ),
        (1, [*TRACEBACK, "MemoryError", "went on", *TRACEBACK, "OSError: save"], "user", "OSError: save"),
        (-signal.SIGABRT, ["free(): invalid pointer", *DUMP], "exit", "was killed by SIGABRT: free(): invalid pointer"),
        (
            -signal.SIGABRT,
            ["  what():  CUDA error: misaligned address", "Exception raised from f", *["frame #0"] * 80, *DUMP],
            "device",
            "was killed by SIGABRT: CUDA error: misaligned address",
        ),
        (1, [TRACEBACK[0], '  File "t.py", line 5, in load', "KeyError: 'a'", "loss is NaN"], "exit", LOGGED),
        (1, [*TRACEBACK, "KeyError: 'a'", *["shard"] * 40, "no data"], "user", "KeyError: 'a' ... no data"),
        (137, ["run.sh: line 2:  41 Killed  python t.py"], "exit", "was killed by SIGKILL (exit code 137)"),
        (
            2,
            ["usage: t.py", "t.py: error: no --lr"],
            "exit",
            "exited with code 2, after printing: t.py: error: no --lr",
        ),
    ],
)
def test_the_cause(code, stderr, kind, message):
    fault = from_exit(code, stderr)
    assert (fault.kind, fault.message) == (kind, message)


def test_a_living_process_is_failing_only_of_an_uncaught_exception():
    lines = [*TRACEBACK, "KeyError: 'a'"]
    assert from_last_output(lines, []) is None
    assert from_last_output([f"[rank2]: {line}" for line in lines], []).message == "KeyError: 'a'"


def test_a_caught_and_printed_lost_link_is_a_secondary_error():
    fault = from_exit(1, [], ["training failed: Connection closed by peer"])
    assert (fault.kind, fault.secondary) == ("communication", True)


def test_a_crash_shows_the_thread_that_crashed():
    assert from_exit(-signal.SIGSEGV, DUMP).details.splitlines() == DUMP[3:5]


def test_stdout_is_read_when_stderr_is_empty():
    assert from_exit(5, [], ["no tests ran in 0.01s"]).message.endswith("no tests ran in 0.01s")


@pytest.mark.parametrize("text", ["", '{"message": {"mess', "[]", '{"message": 3}', '{"message": {"extraInfo": 1}}'])
def test_an_error_file_that_is_not_whole_says_nothing(tmp_path, text):
    (tmp_path / "error.json").write_text(text)
    assert read_record(tmp_path / "error.json") is None


def test_an_error_file_with_a_bare_message(tmp_path):
    (tmp_path / "error.json").write_text(json.dumps({"message": "MemoryError: 3 GB"}))
    assert read_record(tmp_path / "error.json").fault.kind == "memory"


@pytest.mark.parametrize(
    ("membership", "mount", "file"),
    [
        ("0::/job/step", "/ {} rw shared:4 - cgroup2 cgroup2 rw", "job/memory.events"),
        ("5:cpu:/\n4:memory:/docker/a\n0::/", "/docker/a {} rw - cgroup cgroup rw,memory", "memory.oom_control"),
    ],
)
def test_only_a_new_kill_in_our_cgroup_is_confirmed(tmp_path, monkeypatch, membership, mount, file):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {mount.format(tmp_path)}\n")
    (tmp_path / "job/step").mkdir(parents=True)

    def kills(number):
        (tmp_path / file).write_text(f"oom_kill_disable 0\noom 99\noom_kill {number}\n")

    kills(3)
    watch = oom.OomWatch(tmp_path)
    assert not watch.confirms_kill()
    kills(4)
    assert [watch.confirms_kill(), watch.confirms_kill()] == [True, False]
    kills(5)
    for now in (0, 60):
        monkeypatch.setattr(oom.time, "monotonic", lambda now=now: now)
        watch.sample()
    assert not watch.confirms_kill()
