"""Signals, and what is left after a job."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from launching import RANKGUARD, alive, wait_for

FAMILY = """
    import os, pathlib, signal, subprocess, sys, time
    from multiprocessing import shared_memory

    RANK, ATTEMPT = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]

    def handle(number, frame):
        pathlib.Path(f"got_{number}_{RANK}").touch()
        while not os.path.exists("saved"):
            time.sleep(0.01)
        sys.exit(print("saved on", RANK))

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1) if "handle" in sys.argv else ():
        signal.signal(number, handle)
    memory = shared_memory.SharedMemory(create=True, size=1)
    subprocess.Popen(["sleep", "600"])
    daemon = subprocess.run(["sh", "-c", "trap '' TERM INT HUP; sleep 600 >&- & echo $!"], start_new_session=True,
                            stdout=subprocess.PIPE)
    pathlib.Path(f"draft_{RANK}").write_text(f"{memory.name} {int(daemon.stdout)}")
    os.rename(f"draft_{RANK}", f"up_{ATTEMPT}_{RANK}")
    while not os.path.exists("go"):
        time.sleep(0.01)
"""


@pytest.fixture
def job(start, script):
    def start_family(*flags, handle=False, shell=False, **settings):
        task = [script(FAMILY), "handle"] if handle else [script(FAMILY)]
        task = ["sh", "-c", 'python "$@"; echo after', "sh", *task] if shell else task
        run = start(
            "--worker_num=2", *flags, *task, popen={"start_new_session": True, "preexec_fn": hear_all}, **settings
        )
        wait_for(lambda: len(list(run.folder.glob("up_0_*"))) == 2)
        run.family = run.descendants()
        return run

    return start_family


def hear_all():
    """The tests may run in the background of a shell, which ignores these."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


def left_by(run):
    notes = [path.read_text().split() for path in run.folder.glob("up_*")]
    assert {int(pid) for _, pid in notes} & {process.pid for process in run.family}
    return alive(run.family) + [name for name, _ in notes if Path("/dev/shm", name).exists()]


@pytest.mark.parametrize("end", ["finish", "rank", "launcher", "group", "agent"])
def test_nothing_is_left(job, end):
    run = job()
    with subprocess.Popen(["sleep", "600"]) as unrelated:
        {
            "finish": (run.folder / "go").touch,
            "rank": lambda: os.kill(run.pids()[1], signal.SIGKILL),
            "launcher": run.process.kill,
            "group": lambda: os.killpg(run.process.pid, signal.SIGKILL),
            "agent": psutil.Process(run.process.pid).children()[0].kill,
        }[end]()
        code = run.wait().code
        if code == -signal.SIGKILL:
            wait_for(lambda: not alive(run.family))
        untouched = unrelated.poll() is None
        unrelated.kill()
    assert (left_by(run), untouched) == ([], True)
    assert (code, run.events("job_ended")[0]["exit_code"]) == {"finish": (0, 0), "rank": (1, 1), "agent": (1, 1)}.get(
        end, (-9, 137)
    )


@pytest.mark.parametrize("victim", ["rank", "agent"])
def test_a_child_that_the_shell_started_before_us_is_not_ours(job, victim):
    run = job(launcher=["sh", "-c", 'setsid sleep 601 & exec "$@"', "sh", *RANKGUARD])
    (stranger,) = [process for process in run.family if "601" in process.cmdline()]
    (agent,) = set(psutil.Process(run.process.pid).children()) - {stranger}
    os.kill(run.pids()[0] if victim == "rank" else agent.pid, signal.SIGKILL)
    left = left_by(run.wait())
    stranger.kill()
    assert left == [stranger]


def test_torchs_loader_workers_and_shared_files_go_with_a_killed_launcher(start, script):
    path = script("""
        import os, pathlib, time, torch
        torch.multiprocessing.set_sharing_strategy("file_system")
        batch = next(batches := iter(torch.utils.data.DataLoader(torch.ones(64, 8), num_workers=2)))
        pathlib.Path("up").touch()
        time.sleep(600)
    """)
    run = start(path)
    wait_for((run.folder / "up").exists)
    family = run.descendants()

    def files():
        return [file for process in family for file in Path("/dev/shm").glob(f"torch_{process.pid}_*")]

    assert files()
    run.process.kill()
    wait_for(lambda: not alive(family))
    assert files() == []


def test_a_restart_ends_what_the_last_attempt_left(job):
    run = job("--max_restarts=1")
    daemons = [psutil.Process(int(path.read_text().split()[1])) for path in run.folder.glob("up_0_*")]
    os.kill(run.pids()[0], signal.SIGKILL)
    wait_for(lambda: len(list(run.folder.glob("up_1_*"))) == 2)
    assert alive(daemons) == []


@pytest.mark.parametrize(
    ("number", "flags", "shell"),
    [(signal.SIGTERM, [], True), (signal.SIGINT, [], False), (signal.SIGUSR1, ["--signals-to-handle=SIGUSR1"], False)],
)
def test_a_signal_reaches_the_workers_who_get_time_to_save(job, number, flags, shell):
    run = job(*flags, handle=True, shell=shell)
    run.process.send_signal(number)
    wait_for(lambda: len(list(run.folder.glob(f"got_{number}_*"))) == 2)
    (run.folder / "saved").touch()
    assert run.wait().code == run.events("job_ended")[0]["exit_code"] == 128 + number
    assert (run.console.count("saved on"), run.blamed(), left_by(run)) == (2, [], [])
    assert "job ended" in run.console.splitlines()[-1]


def test_a_signal_to_every_process_blames_nobody(job):
    run = job("--max_restarts=1", handle=True, shell=True)
    for process in [
        *(psutil.Process(pid) for pid in run.pids().values()),
        psutil.Process(run.process.pid),
        *run.family,
    ]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    wait_for(lambda: "passing on" in run.console)
    (run.folder / "saved").touch()
    assert (run.wait().code, run.blamed(), run.started()) == (143, [], [0, 1])
    assert "saved on 0" in run.console and "saved on 1" in run.console


def test_ctrl_c_ends_a_shells_loop(job):
    run = job(launcher=["bash", "-c", 'for turn in 1 2; do "$@"; done', "bash", *RANKGUARD])
    os.killpg(run.process.pid, signal.SIGINT)
    assert (run.wait().code, len(run.events("job_started"))) == (-signal.SIGINT, 1)


def test_the_grace_period_ends(job):
    run = job("--shutdown-timeout=0.2", handle=True)
    run.process.terminate()
    assert (run.wait().code, left_by(run)) == (143, [])


@pytest.mark.parametrize("then", [signal.SIGINT, signal.SIGKILL])
def test_the_grace_period_can_be_cut_short(job, then):
    run = job("--shutdown-timeout=3600", handle=True)
    run.process.send_signal(signal.SIGINT)
    wait_for(lambda: list(run.folder.glob("got_*")))
    wait_for(lambda: run.process.send_signal(then) or not alive(run.family))
    assert (run.wait().code, left_by(run)) == (130 if then == signal.SIGINT else -9, [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_launcher_exits_leaves_the_exit_code(job, number):
    late = f"""if True:
        import os, sys
        from rankguard.cli.main import main

        class Late:
            def __del__(self, write=os.write, kill=os.kill, pid=os.getpid()):  # as Python clears its modules
                write(2, b"signalled late")
                kill(pid, {number:d})

        late = Late()
        sys.exit(main())
    """
    run = job(launcher=[sys.executable, "-c", late])
    (run.folder / "go").touch()
    assert (run.wait().code, "signalled late" in run.console) == (0, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_agent_tidies_up_leaves_the_exit_code(job, number):
    late = f"""if True:
        import os, sys
        from rankguard.cli.main import main
        from rankguard.launcher.logs.job_log import JobLog

        def signal_the_agent(job_log):  # as Slurm does, which signals every process of a job
            os.write(2, b"signalled late")
            os.kill(os.getpid(), {number:d})

        JobLog.remove_empty_folders = signal_the_agent
        sys.exit(main())
    """
    run = job(launcher=[sys.executable, "-c", late])
    (run.folder / "go").touch()
    assert (run.wait().code, "signalled late" in run.console) == (0, True)


def test_under_nohup_a_hangup_is_ignored(job):
    run = job(launcher=["nohup", *RANKGUARD])
    run.process.send_signal(signal.SIGHUP)
    run.process.terminate()
    assert run.wait().code == 143


@pytest.mark.parametrize("then", [signal.SIGCONT, signal.SIGKILL])
def test_ctrl_z_suspends_the_whole_job(start, script, then):
    run = start("--worker_num=2", script(FAMILY), popen={"process_group": 0, "preexec_fn": hear_all})
    wait_for(lambda: len(list(run.folder.glob("up_0_*"))) == 2)
    run.family = run.descendants()
    watched = [psutil.Process(pid) for pid in (run.process.pid, *run.pids().values())]
    run.process.send_signal(signal.SIGTSTP)
    wait_for(lambda: all(process.status() == psutil.STATUS_STOPPED for process in watched))
    (run.folder / "go").touch()
    run.process.send_signal(then)
    wait_for(lambda: not alive(run.family))
    assert (run.wait().code, left_by(run)) == (0 if then == signal.SIGCONT else -9, [])
