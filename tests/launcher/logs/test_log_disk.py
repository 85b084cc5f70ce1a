"""A log folder that hangs, is slow, or is shared by hosts. These scripts need no torch."""

import json
import os
import re
import signal
import sys
from collections import Counter
from pathlib import Path

import psutil
from cluster import PORT, freeze
from launching import json_lines, wait_for

# While the file `hung` exists, each call that the launcher makes on the log folder waits, as on a dead NFS server.
ON_A_HUNG_DISK = """if True:
    import os, sys, time
    from rankguard.cli.main import main

    logs, write = os.path.abspath("logs"), os.write

    def hang(path):
        while isinstance(path, str | os.PathLike) and os.path.abspath(path).startswith(logs) and os.path.exists("hung"):
            time.sleep(0.01)

    def hang_on_file(event, arguments):
        if event in ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.scandir", "os.symlink"):
            hang(arguments[0])
        elif event == "os.truncate":
            hang(os.readlink(f"/proc/self/fd/{arguments[0]}"))

    def hung_write(fd, data):
        hang(os.readlink(f"/proc/self/fd/{fd}"))
        return write(fd, data)

    sys.addaudithook(hang_on_file)
    os.write = hung_write
    sys.exit(main())
"""
ON_A_SLOW_DISK = """if True:
    import os, sys, time
    from rankguard.cli.main import main

    write = os.write

    def slow_write(fd, data):
        time.sleep(0.03 * ("/logs/" in os.readlink(f"/proc/self/fd/{fd}")))
        return write(fd, data)

    os.write = slow_write
    sys.exit(main())
"""
FAILS_ONCE = """
    import os, pathlib, sys, time
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    pathlib.Path("up").touch()
    while not os.path.exists("hung"):
        time.sleep(0.01)
    print("attempt", attempt)
    sys.exit(attempt == "0" and "a first failure")
"""
WAITS = """
    import os, pathlib, time
    out, name = pathlib.Path(os.environ["TEST_OUT"]), pathlib.Path.cwd().name
    print("on", name, flush=True)
    (out / f"up_{name}_{os.environ['TORCHELASTIC_RESTART_COUNT']}").touch()
    while not (out / "go").exists():
        time.sleep(0.01)
"""


def restart_on_a_hung_disk(start, script, **variables):
    launcher = [sys.executable, "-c", ON_A_HUNG_DISK]
    run = start("--max_restarts=1", "--tee=3", script(FAILS_ONCE), launcher=launcher, **variables)
    wait_for(lambda: (run.folder / "up").exists() and run.started())
    (run.folder / "hung").touch()
    wait_for(lambda: "waiting for the disk" in run.console)
    assert "attempt 1" in run.console and "finished" in run.console and not run.events("fault")
    return run


def test_a_job_restarts_and_ends_while_its_log_disk_hangs_and_all_is_written_after(start, script):
    run = restart_on_a_hung_disk(start, script)
    (run.folder / "hung").unlink()
    run.wait().assert_finished()
    assert [event["event"] for event in run.events()][-4:] == ["fault", "warning", "worker_started", "job_ended"]
    assert all(text in run.log(0) for text in ("attempt 0", "a first failure", "attempt 1"))
    assert [path.read_text() for path in run.folder.glob("logs/*/attempt_1/0/stdout.log")] == ["attempt 1\n"]
    assert "finished" in (run.folder / "logs/scheduler.log").read_text()
    assert not list(run.folder.glob("logs/.*"))


def test_what_a_hung_disk_never_takes_is_put_somewhere_else(start, script, tmp_path):
    run = restart_on_a_hung_disk(start, script, TMPDIR=str(tmp_path))
    run.process.terminate()
    run.wait().assert_finished()
    rescued = Path(re.search(r"did not reach .*logs, and are in (.*)", run.console)[1])
    assert json_lines(rescued / "events.jsonl")[-1]["event"] == "job_ended"
    assert "attempt 1" in (rescued / "worker_0.log").read_text()


def test_a_slow_disk_gets_every_byte_of_a_flood(launch, script):
    flood = script("import os\nfor _ in range(48): os.write(1, (b'x' * 127 + b'\\n') * 8192)")
    run = launch("--redirects=1", flood, launcher=[sys.executable, "-c", ON_A_SLOW_DISK]).assert_finished()
    logs = [run.folder / "logs/worker_0.log", *run.folder.glob("logs/*/attempt_0/0/stdout.log")]
    assert ([path.stat().st_size for path in logs], run.warnings()) == ([48 << 20] * 2, [])


def appended_files(run):
    """The device and inode of each file that the launcher has open to append to."""
    (agent,) = psutil.Process(run.process.pid).children()
    found = set()
    for fd in Path(f"/proc/{agent.pid}/fd").iterdir():
        try:
            flags = re.search(r"flags:\s+(\d+)", (fd.parent.with_name("fdinfo") / fd.name).read_text())[1]
            if int(flags, 8) & os.O_APPEND and fd.is_file():
                found.add((fd.stat().st_dev, fd.stat().st_ino))
        except FileNotFoundError:
            continue
    return found


def test_no_file_has_two_writers_when_a_host_that_was_given_up_comes_back(cluster, script):
    cluster.plan(script(WAITS), flags=["--log_dir=../logs", "--max_restarts=1", "--spares=1"])
    log = cluster.folder / "logs/events.jsonl"

    def count(name):
        return sum(event["event"] == name for event in json_lines(log))

    def start(name, node):
        return cluster.start(name, f"--node_rank={node}", size=1, total=2)

    def assert_one_writer_each():
        writers = Counter(file for run in (first, second, spare) for file in appended_files(run))
        assert set(writers.values()) == {1} and len(writers) >= 4

    cluster.start_controller("controller", f"{cluster.address}:{PORT}")
    wait_for(lambda: "listens" in (cluster.folder / "controller/console.txt").read_text())
    first = start("first", 0)
    wait_for(lambda: count("waiting"))
    second = start("second", 1)
    spare = start("spare", 2)
    wait_for(lambda: count("spare_joined") and count("worker_started") == 2)
    wait_for(lambda: "on first" in (log.parent / "worker_0.log").read_text())
    assert_one_writer_each()
    frozen = freeze(first)
    wait_for(lambda: count("worker_started") == 4 and "on spare" in (log.parent / "worker_0.log").read_text())
    assert_one_writer_each()
    for process in frozen:
        process.send_signal(signal.SIGCONT)
    assert first.wait().code == 75
    cluster.release()
    assert (second.wait().code, spare.wait().code) == (0, 0)
    assert [count(name) for name in ("job_started", "fault", "host_left", "job_ended")] == [1, 1, 1, 1]
    assert "this host leaves" in (log.parent / "scheduler.log").read_text()
    assert re.findall("on (first|spare)", (log.parent / "worker_0.log").read_text()) == ["first", "spare"]
    status = json.loads(second.command("status", "--json", "../logs").communicate()[0])
    assert (status["state"], status["faults"]) == ("finished", {"host": 1})
