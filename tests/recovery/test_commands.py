"""pause, resume, save and stop; and a scheduler's signals."""

import contextlib
import signal

import psutil
import pytest
from launching import JOBS, on_torch_and_jax, results_in, wait_for

long = pytest.mark.long


def at_step(run, act):
    """Acts while the job is held in a step, and lets it go on once the controller has the request."""
    wait_for((run.folder / "injected_0").exists)
    result = act()
    wait_for(lambda: run.events("requested"))
    (run.folder / "go").touch()
    return result


def answer(command):
    return command.communicate(timeout=120)[0].strip(), command.returncode


@on_torch_and_jax
def test_pause_save_and_resume(begin, reference):
    run = begin("--hang_timeout=20", faults=[("hold", 0, "top", 11)])
    assert answer(at_step(run, lambda: run.command("pause", "logs"))) == ("paused before step 12", 0)
    assert sorted((entry["rank"], entry["step"]) for entry in run.traced("pause")) == [(rank, 12) for rank in range(4)]
    refused, code = answer(run.command("resume", "logs", RANKGUARD_TOKEN="wrong"))
    assert code == 1 and "another token" in refused
    psutil.Process(run.pids()[2]).kill()
    wait_for(run.recoveries)
    said, code = answer(run.command("save", next(run.folder.glob("logs/.*.address")).read_text()))
    assert (said.startswith("saved step 12 in "), code, run.saved_steps()) == (True, 0, [12])
    assert max(entry["step"] for entry in run.traced("update")) == 11
    assert answer(run.command("resume", "--log_dir=logs")) == ("going on at step 12", 0)
    assert results_in(run.wait().assert_finished().folder, "standard") == reference("standard")
    assert [event["step"] for name in ("paused", "resumed") for event in run.events(name)] == [12, 12]
    assert answer(run.command("pause", "logs")) == ("rankguard: error: no running job logs to logs", 1)


@long
@on_torch_and_jax
def test_save_and_stop(begin, resume, tmp_path):
    run = begin(f"--checkpoint_dir={tmp_path / 'saved'}", faults=[("hold", 0, "top", 11)])
    said, code = answer(at_step(run, lambda: run.command("stop", "logs")))
    assert (code, run.wait().code, run.saved_steps(), run.traced("pause")) == (0, 75, [12], [])
    assert "stopped on request" in said and "the same command" in run.verdict_line("saved")
    assert resume(tmp_path / "saved") == 12


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGUSR1, marks=long)])
def test_a_signal_to_every_process_saves_the_step(start, train, tmp_path, number):
    flags = [f"--checkpoint_dir={tmp_path / 'saved'}", "--stop_signal=SIGUSR1"]
    run = start("--worker_num=4", *flags, JOBS / "protected.py", "workers", faults=[("hold", 0, "top", 5)])

    def signal_all():
        family = run.descendants()
        assert any(process.ppid() in run.pids().values() for process in family), "there are no loader workers"
        for process in [*reversed(family), psutil.Process(run.process.pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    at_step(run, signal_all)
    assert (run.wait().code, run.blamed(), run.started()) == (75, [], [0, 1, 2, 3])
    assert run.saved_steps() in ([5], [6])  # a loader's death may cut the step short
    assert train("workers", flags=flags).events("resumed")[0]["step"] == run.saved_steps()[0]


@long
@on_torch_and_jax
def test_a_step_that_outlasts_its_share_of_the_grace_is_cut_short(begin, resume, tmp_path):
    run = begin(f"--checkpoint_dir={tmp_path / 'saved'}", "--shutdown_timeout=16", faults=[("sleep", 1, "forward", 7)])
    wait_for((run.folder / "injected_0").exists)
    run.process.terminate()
    assert (run.wait().code, run.saved_steps(), run.blamed()) == (75, [7], [])
    assert resume(tmp_path / "saved") == 7


@long
def test_sigterm_to_one_worker_is_that_workers_death(begin, reference):
    run = begin(faults=[("hold", 1, "top", 7)])
    wait_for((run.folder / "injected_0").exists)
    psutil.Process(run.pids()[1]).terminate()
    assert (run.wait().assert_finished().blamed(), run.saved_steps()) == ([("exit", 1)], [])
    assert results_in(run.folder, "standard") == reference("standard")
