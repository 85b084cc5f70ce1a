"""The console and the logs."""

import contextlib
import os
import pty
import re
import socket
import subprocess
from collections import Counter

import psutil
import pytest
from launching import RANKGUARD, wait_for

BOTH = """
    import os, sys
    print("out", os.environ["RANK"])
    print("err, too", os.environ["RANK"], file=sys.stderr)
"""
FLOOD = """
    import os, pathlib, sys, time
    for _ in range(int(sys.argv[1])):
        os.write(1, (b"x" * 127 + sys.argv[2].encode()) * 8192)
    pathlib.Path("printed").touch()
    while "wait" in sys.argv and not os.path.exists("go"):
        time.sleep(0.01)
    sys.exit("the end" if "fail" in sys.argv else 0)
"""


def workers_lines(run):
    return sorted(line for line in run.console.splitlines() if not line.startswith("rankguard: "))


@pytest.mark.parametrize(
    ("flags", "shown", "files"),
    [
        ("--tail_worker_log=1", ["err, too 1", "out 1"], []),
        ("--local-ranks-filter=0 -r 1", ["err, too 0"], ["0/stdout.log", "1/stdout.log"]),
        ("-r 0:3,1:1 -t 0:1 --role=r", ["[r0]:out 0", "err, too 1"], ["0/stderr.log", "0/stdout.log", "1/stdout.log"]),
    ],
)
def test_what_reaches_the_console(launch, script, flags, shown, files):
    run = launch("--worker_num=2", *flags.split(), script(BOTH)).assert_finished()
    written = {str(path).partition("attempt_0/")[2]: path.read_text() for path in run.folder.glob("logs/*/*/*/*.log")}
    assert (workers_lines(run), sorted(written)) == (shown, files)
    assert all(text.endswith(f" {name[0]}\n") and text[:3] == name[5:8] for name, text in written.items())
    assert sorted(run.log(0).splitlines()) == ["err, too 0", "out 0"]


def test_log_names_prefixes_and_filters(launch, script):
    flags = ["--worker_log_name={hostname}-{ip}", "--tee=3", "--duplicate-stderr-filters=none,err,, too 1"]
    run = launch("--worker_num=2", *flags, script(BOTH), TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE="${rank}> ")
    assert "1> out 1" in workers_lines(run.assert_finished())
    assert "out 1" in (run.folder / f"logs/{socket.gethostname()}-127.0.0.1_1.log").read_text()
    assert [path.read_text() for path in run.folder.glob("logs/*/attempt_0/filtered_*")] == ["1> err, too 1\n"]


def test_lines_never_interleave_and_none_is_lost(launch, script):
    path = script("""
        import os
        mark = os.environ["RANK"].encode()
        for line in range(300):
            for piece in range(20):
                os.write(1 + line % 2, mark * (20_000 if line % 50 == 0 else 5))
            os.write(1 + line % 2, b"\\n")
        os.write(1, mark * 100)
    """)
    run = launch("--worker_num=4", path).assert_finished()
    expected = {str(rank) * length: n for rank in range(4) for length, n in ((100, 295), (400_000, 6))}
    assert Counter(workers_lines(run)) == expected


def test_bars_bad_bytes_and_long_lines(launch, script):
    path = script("""
        import os, tqdm
        for _ in tqdm.tqdm(range(3000), mininterval=0, miniters=1):
            pass
        os.write(1, b"caf\\xe9 \\x00\\n" + b"y" * 5_000_000 + b"\\nlast\\n")
    """)
    run = launch("--no_preload", path).assert_finished()
    console = (run.folder / "console.txt").read_bytes().decode()
    assert "3000/3000" in console and console.count("/3000") <= 3 and "\r" not in console
    assert "caf\ufffd" in console and "in the log]\nlast\n" in console
    assert b"caf\xe9 \x00\n" + b"y" * 5_000_000 + b"\nlast\n" in (run.folder / "logs/worker_0.log").read_bytes()


def test_a_terminal_shows_a_prompt_and_a_bar_at_once(start, script):
    path = script("""
        import os, time
        for text, cue in (("\\r10%", "a"), ("\\r90%", "b"), ("\\nName? ", "c")):
            print(text, end="")
            while not os.path.exists(cue):
                time.sleep(0.01)
        print("Ada")
    """)
    screen, terminal = pty.openpty()
    run = start(path, popen={"stdout": terminal})
    os.close(terminal)
    seen = b""
    for text, cue in ((b"10%", "a"), (b"90%", "b"), (b"Name? ", "c"), (b"finished\r\n", "d")):
        while not seen.endswith(text):
            seen += os.read(screen, 4096)
        (run.folder / cue).touch()
    run.wait().assert_finished()
    os.close(screen)
    assert b"10%\r\x1b[K90%\r\nName? Ada\r\n" in seen


@pytest.mark.parametrize("console", ["blocked", "head", "absent"])
def test_a_console_that_takes_nothing_stalls_nothing(start, script, console):
    launcher = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *RANKGUARD] if console == "absent" else RANKGUARD
    run = start(script(FLOOD), 40, "\n", launcher=launcher, popen={"stdout": subprocess.PIPE})
    with run.process.stdout as pipe:
        if console == "head":
            pipe.readline()
            pipe.close()
        run.wait().assert_finished()
    assert (run.folder / "logs/worker_0.log").stat().st_size == 40 << 20
    assert run.events("job_ended")[0]["exit_code"] == 0


def test_the_verdict_does_not_wait_behind_a_backlog(start, script):
    run = start(script(FLOOD), 40, "\n", "fail", popen={"stdout": subprocess.PIPE})
    wait_for(lambda: run.events("job_ended"))
    console = run.process.communicate()[0].decode()
    assert len(console) < 3 << 20 and "the end" in console.splitlines()[-2]
    left_out = int(re.search(r"so ([\d,]+) bytes are only in the logs", console)[1].replace(",", ""))
    assert console.count("x" * 127) * 128 + left_out >= 40 << 20


def test_logs_can_be_turned_off(launch, script):
    run = launch("--log_dir=/dev/null", "--rdzv_id=", "-t3", script(BOTH)).assert_finished()
    assert (len(workers_lines(run)), [path.name for path in run.folder.iterdir()]) == (2, ["console.txt"])


def test_a_full_disk_is_reported_once(start, script, tmp_path):
    (logs := tmp_path / "run0/logs").mkdir(parents=True)
    for name in ("worker_0.log", "worker_1.log", "scheduler.log"):
        (logs / name).symlink_to("/dev/full")
    run = start("--worker_num=2", script(BOTH)).wait().assert_finished()
    assert run.console.count("No space left on device") == len(run.warnings()) == 1
    assert len(workers_lines(run)) == 4


@pytest.mark.parametrize("ending", ["\n", "x", "\r"], ids=["lines", "one line", "a bar"])
def test_the_launcher_holds_only_a_bounded_backlog(start, script, tmp_path, ending):
    """The limit is a quarter of what is printed. benchmarks/startup.py measures it."""
    (logs := tmp_path / "run0/logs").mkdir(parents=True)
    (logs / "worker_0.log").symlink_to(os.devnull)
    path = script("import os, time\nwhile not os.path.exists('limited'): time.sleep(0.01)\nif True:" + FLOOD)
    run = start(path, 1024, ending, popen={"stdout": subprocess.PIPE})
    wait_for(run.started)
    (agent,) = psutil.Process(run.process.pid).children()
    limit = agent.memory_info().data + (256 << 20)
    agent.rlimit(psutil.RLIMIT_DATA, (limit, limit))
    (run.folder / "limited").touch()
    wait_for(lambda: run.events("job_ended") or run.process.poll() is not None)
    with contextlib.closing(run.process.stdout) as pipe:
        assert b"MemoryError" not in pipe.read()
    assert (run.wait().assert_finished().folder / "printed").exists()
