"""Snapshots, checkpoints and final saves of real jobs. Every resumed run must end in torchrun's bits."""

import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from launching import JOBS, RANKGUARD, on_torch_and_jax, results_in, wait_for

import rankguard

long = pytest.mark.long
ci = pytest.mark.ci
LINEAR = """
    import sys, torch, rankguard

    @rankguard.resilient
    def train(job):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, WIDTH), torch.nn.BatchNorm1d(WIDTH)))
        optimizer = torch.optim.Adam(model.parameters())
        job.protect(model=model, seen=rankguard.per_rank(job.rank), **({} if "bare" in sys.argv else {"optimizer": optimizer}))
        for step in job.steps(int(sys.argv[1])):
            model(torch.randn(3, 4)).square().mean().backward()
            with job.update():
                optimizer.step()
                optimizer.zero_grad()
        if not job.rank:
            torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}, "final.pt")

    WIDTH = 2_000_000 if "wide" in sys.argv else 5
    train()
"""  # noqa: E501


def everyone(kind, point, step):
    return [(kind, rank, point, step) for rank in range(4)]


@on_torch_and_jax
@ci
def test_the_same_command_resumes_past_a_damaged_and_a_partial_checkpoint(begin, train, tmp_path):
    flags = [f"--checkpoint_dir={tmp_path / 'saved'}", "--checkpoint_every=6", "--checkpoint_keep=2"]
    first = begin(*flags, faults=[("hold", 0, "top", 21)])
    wait_for(lambda: 18 in first.saved_steps())
    second = begin(*flags).wait()
    assert (second.code, second.events()) == (2, []) and "another job is writing" in second.console
    first.process.kill()
    assert first.saved_steps() == [6, 12, 18]
    assert sorted(path.name for path in (tmp_path / "saved").glob("[!.]*")) == [
        "latest",
        "step_00000012",
        "step_00000018",
    ]
    with (tmp_path / "saved/latest/rank_2.safetensors").open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"?")
    (tmp_path / "saved/.partial-step_00000024-00").mkdir()
    run = train("standard", ("exit", 1, "update", 13), flags=flags)
    assert [(event["step"], event["source"]) for event in run.events("resumed")] == [(12, "checkpoint")]
    assert run.saved_steps() == [18, 24, 30, 36, 40]
    partial, damaged = run.warnings()
    assert "step_00000024" in partial and "step_00000018: rank_2.safetensors does not match its checksum" in damaged
    assert [entry["files"] for entry in run.traced("load")] == [{f"{rank}.txt": "step 12" for rank in range(4)}] * 4


@long
def test_a_rank_killed_in_a_save_does_not_cost_that_checkpoint(train):
    run = train("standard", ("exit", 2, "on_save", 10), flags=["--checkpoint_every=10"])
    assert (run.saved_steps(), run.recoveries()) == ([10, 20, 30, 40, 40], [("replica", 10)])
    (folder,) = (run.folder / "logs/checkpoints").iterdir()
    assert len(rankguard.load(folder)["scores"]) == 5  # the last validation came after the first save of step 40
    assert run.verdict_line("saved").endswith(f"add --checkpoint_dir={folder}")
    assert not list(folder.glob(".partial*"))


@long
def test_a_finished_job_can_be_loaded_and_extended(launch, script, tmp_path):
    flags = ["--worker_num=2", f"--checkpoint_dir={tmp_path / 'saved'}", script(LINEAR)]
    assert launch(*flags, 3).assert_finished().saved_steps() == [3]
    extended = launch(*flags, 7).assert_finished()
    assert extended.warnings() == ["the loop had 3 steps when the checkpoint was saved, and now has 7"]
    whole = torch.load(launch("--worker_num=2", flags[-1], 7).assert_finished().folder / "final.pt")
    loaded = rankguard.load(tmp_path / "saved")
    assert list(loaded["model"]) == list(whole["model"])
    torch.testing.assert_close(loaded["model"], whole["model"], rtol=0, atol=0)
    torch.testing.assert_close(loaded["optimizer"]["state"], whole["optimizer"]["state"], rtol=0, atol=0)
    assert (loaded["seen"], rankguard.load(tmp_path / "saved/latest", rank=1)["seen"]) == (0, 1)


@long
@pytest.mark.parametrize(
    ("first", "second", "named"), [("bare", "", "is not in the checkpoint"), ("", "bare", "is not protected now")]
)
def test_a_checkpoint_of_other_items_fails_loudly(launch, script, tmp_path, first, second, named):
    flags = [f"--checkpoint_dir={tmp_path / 'saved'}", script(LINEAR)]
    launch(*flags, 3, first).assert_finished()
    run = launch(*flags, 5, second)
    assert (run.code, run.saved_steps()) == (1, [])
    assert "'optimizer'" in run.verdict_line("cause") and named in run.verdict_line("cause")


@pytest.mark.parametrize(
    ("modes", "code"), [pytest.param("{TTP:1}", 75, marks=ci), pytest.param("{TTP:0}", 1, marks=long)]
)
@on_torch_and_jax
def test_the_last_step_is_saved_with_rank_0_dead(begin, resume, tmp_path, modes, code):
    run = begin(
        f"--checkpoint_dir={tmp_path / 'saved'}", faults=[("exit", 0, "update", 13)], MS_ENABLE_TFT=modes
    ).wait()
    assert (run.code, run.blamed(), run.started()) == (code, [("exit", 0)], [0, 1, 2, 3])
    assert run.saved_steps() == ([14] if code == 75 else [])
    if code == 75:
        assert resume(tmp_path / "saved") == 14


@long
def test_a_job_that_fails_every_time_stops_soon_with_its_traceback_and_its_state(begin, resume):
    run = begin(faults=[("user", 1, "forward", 9)] * 2).wait()
    assert (run.code, run.saved_steps()) == (1, [9]) and "in forward" in run.verdict
    assert resume(shlex.split(run.verdict_line("saved"))[-1].partition("=")[2]) == 9


@on_torch_and_jax
def test_half_written_state_is_never_saved(begin, resume, tmp_path):
    flags = [f"--checkpoint_dir={tmp_path / 'saved'}", "--snapshot_every=5", "--max_restarts=0"]
    run = begin(*flags, faults=everyone("exit", "update", 12)).wait()
    assert (run.code, run.saved_steps()) == (1, [10])
    assert resume(tmp_path / "saved") == 10


@pytest.mark.parametrize(
    ("faults", "modes"),
    [
        pytest.param(everyone("exit", "update", 18), "", marks=ci),
        pytest.param([("device", 2, "backward", 18)], "{RSC:1}", marks=long),
        pytest.param([("communication", 1, "top", 18)] * 3, "", marks=long),
    ],
    ids=["all die", "repair is off", "repair has failed"],
)
@on_torch_and_jax
def test_all_workers_restart_from_a_snapshot(train, faults, modes):
    run = train("standard", *faults, flags=["--snapshot_every=8"], RANKGUARD_MODES=modes)
    assert (run.recoveries()[-1], run.events("recovered")[-1]["steps_lost"]) == (("snapshot", 16), 2)
    assert sorted(run.started()) == [0, 0, 1, 1, 2, 2, 3, 3]


@long
@on_torch_and_jax
def test_a_job_that_is_preempted_again_and_again_finishes(begin, reference, tmp_path):
    for step in (5, 17, 31):
        run = begin(f"--checkpoint_dir={tmp_path / 'saved'}", "--max_restarts=0", faults=[("hold", 3, "top", step)])
        wait_for((run.folder / "injected_0").exists)
        run.process.terminate()
        wait_for(lambda run=run: run.events("requested"))
        (run.folder / "go").touch()
        assert (run.wait().code, run.saved_steps()) == (75, [step + 1])
    last = begin(f"--checkpoint_dir={tmp_path / 'saved'}").wait().assert_finished()
    assert results_in(last.folder, "standard") == reference("standard")


FAILING_DISK = """
    import errno, os, runpy, sys, time
    def hook(event, args):
        if event == "open" and str(args[0]).endswith("rank_1.safetensors") and "w" in str(args[1]):
            while os.path.exists("slow"):
                time.sleep(0.01)
            if os.path.exists("full") or ("step_00000020" in str(args[0]) and os.path.exists("full at 20")):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    sys.addaudithook(hook)
    runpy.run_module("rankguard", run_name="__main__")
"""


@long
def test_a_failed_save_is_retried_reported_and_displaces_nothing(begin, script, tmp_path):
    (tmp_path / "run0").mkdir()
    for name in ("full", "full at 20"):
        (tmp_path / "run0" / name).touch()
    flags = ["--checkpoint_dir=saved", "--checkpoint_every=10", "--checkpoint_keep=1"]
    run = begin(*flags, faults=[("hold", 0, "top", 25)], launcher=[sys.executable, script(FAILING_DISK)])
    assert "step 10: No space left on device" in wait_for(run.warnings)[0]
    (run.folder / "full").unlink()
    (failed,) = wait_for(lambda: run.events("checkpoint_failed"))
    assert (failed["step"], run.saved_steps()) == (20, [10]) and "No space left" in failed["message"]
    assert sorted(path.name for path in (run.folder / "saved").iterdir()) == [".lock", "latest", "step_00000010"]
    (run.folder / "go").touch()
    assert run.wait().assert_finished().saved_steps() == [10, 30, 40, 40]


@long
@pytest.mark.parametrize("grace", [3600, 2])
def test_a_save_gets_the_grace_period_that_is_set(begin, script, tmp_path, grace):
    (tmp_path / "run0").mkdir()
    (slow := tmp_path / "run0/slow").touch()
    flags = [f"--shutdown_timeout={grace}", "--checkpoint_every=5", "--hang_timeout=2"]
    run = begin(*flags, faults=[("hold", 0, "on_save", 20)], launcher=[sys.executable, script(FAILING_DISK)])
    wait_for((run.folder / "injected_0").exists)  # so training has not waited for the disk
    run.process.terminate()
    wait_for(lambda: run.events("requested"))
    (run.folder / "go").touch()
    if grace == 2:
        assert (run.wait().code, run.saved_steps()) == (143, []) and "did not finish in time" in run.console
    else:
        wait_for(lambda: len(list(run.folder.glob("logs/checkpoints/*/.partial*/user/*"))) == 5 * 4)
        slow.unlink()
        assert (run.wait().code, run.saved_steps(), run.blamed()) == (
            75,
            [5, 10, 15, 20, 20],
            [],
        )  # before and after job.every


@long
def test_state_larger_than_dev_shm(launch, script):
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    flags = ["--snapshot_every=1", "--inject=exit:0:2", script(LINEAR), 3, "wide"]
    assert launch(*flags, launcher=[*small, *RANKGUARD]).assert_finished().recoveries() == [("snapshot", 2)]


@long
def test_an_interval_by_the_clock_or_by_the_faults(begin, tmp_path):
    (history := tmp_path / "ato.json").write_text('{"failure_count": 9, "total_steps": 960, "mine": 1}')
    modes = f"{{ARF:1,ATO:1,ATO_THRESHOLD:10,ATO_PATH:{history}}}"
    faults = [("exit", 1, "top", 3), *(("delay", 0, "top", step) for step in range(40))]
    run = (
        begin("--checkpoint_every=auto", faults=faults, TEST_DELAY="0.1", RANKGUARD_MODES=modes)
        .wait()
        .assert_finished()
    )
    assert len(run.saved_steps()) >= 3
    (advice,) = run.events("advice")
    assert (advice["faults"], advice["steps"]) == (10, 1000) and advice["checkpoint_every"] >= 1
    assert history.read_text() == '{"failure_count": 10, "total_steps": 1000, "mine": 1}'


@long
def test_ctrl_c_ends_the_workers_and_saves_nothing(begin):
    run = begin(
        "--shutdown_timeout=3600",
        faults=[("hold", 0, "top", 5)],
    )
    wait_for((run.folder / "injected_0").exists)
    run.process.send_signal(signal.SIGINT)
    assert (run.wait().code, run.saved_steps()) == (130, [])


@pytest.mark.parametrize(
    "fixture", sorted((JOBS.parent / "fixtures").glob("checkpoint_v*")), ids=lambda path: path.name
)
def test_every_format_version_resumes(launch, tmp_path, fixture):
    shutil.copytree(fixture, tmp_path / "saved")
    task = [JOBS / "tiny.py", 2, *(["table"] if fixture.name != "checkpoint_v1" else [])]
    run = launch("--worker_num=2", f"--checkpoint_dir={tmp_path / 'saved'}", *task).assert_finished()
    assert (run.events("resumed")[0]["step"], run.log(1)) == (3, "6 -7.78125 6\n")


def test_a_folder_of_damaged_checkpoints_is_no_fresh_start(launch, tmp_path):
    (tmp_path / "saved/step_00000004").mkdir(parents=True)
    (tmp_path / "saved/step_00000005").mkdir()
    run = launch(f"--checkpoint_dir={tmp_path / 'saved'}", "--no_preload", JOBS / "tiny.py", 1)
    assert (run.code, run.started()) == (2, []) and "only damaged checkpoints (step_00000005: " in run.console


@long
def test_a_job_with_infinities_that_breaks_out_and_then_takes_its_time(launch, script):
    path = script("""
        import time, torch, rankguard

        @rankguard.resilient
        def train(job):
            masked = torch.nn.ParameterDict({"mask": torch.full([2], -torch.inf)})
            state = job.protect(masked=masked, best=[torch.full([2], torch.inf), torch.zeros(9)], count=0)
            for step in job.steps(10):
                with job.update():
                    state.count += 1
                if step == 5:
                    break
            state.best = [tensor.fill_(job.rank + 1) for tensor in state.best]
            time.sleep(3)

        train()
    """)
    run = launch("--worker_num=2", "--checkpoint_dir=saved", "--snapshot_every=2", "--hang_timeout=1", path)
    assert (run.assert_finished().blamed(), run.saved_steps()) == ([], [6])
    loaded = rankguard.load(run.folder / "saved")
    assert (loaded["count"], torch.cat(loaded["best"]).unique().tolist()) == (6, [0, torch.inf])  # as at the break
