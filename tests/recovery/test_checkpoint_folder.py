"""Going back to a checkpoint, and folders of them that fail, vanish or were copied."""

import shlex
import shutil
import sys

import pytest
from launching import wait_for

import rankguard

long = pytest.mark.long
# It needs no framework, so it starts fast. `total` tells which steps a run has taken, and with which factor.
COUNTER = """
    import os, sys, time, rankguard

    class Notes(rankguard.Callback):
        def on_save(self, incident):
            (incident.path / "notes.txt").write_text("mine")

    @rankguard.resilient(framework="numpy", callbacks=[Notes()] * ("NOTES" in os.environ))
    def train(job):
        state = job.protect(total=0)
        for step in job.steps(int(sys.argv[1])):
            if str(step) in os.environ.get("HOLD", "").split():
                open(f"at_{step}", "w").close()
                while not os.path.exists(f"go_{step}"):
                    time.sleep(0.005)
            with job.update():
                state.total += step * int(os.environ.get("FACTOR", 1))

    train()
"""
# Root may write anywhere, so the launcher is told what a read-only disk would tell it.
READ_ONLY = """
    import errno, os, runpy, sys
    def hook(event, args):
        writes = event in ("os.mkdir", "os.rename", "os.symlink") or (event == "open" and args[2] & os.O_CREAT)
        for folder in os.environ["READ_ONLY"].split() if writes else ():
            if f"/{folder}/" in str(args[0]) and os.path.exists("read-only"):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    sys.addaudithook(hook)
    runpy.run_module("rankguard", run_name="__main__")
"""


@pytest.fixture
def count(start, script):
    path = script(COUNTER, "counter.py")
    return lambda steps, *flags, **settings: start("--worker_num=2", *flags, path, steps, **settings)


@pytest.fixture
def saved(count, tmp_path):
    """A folder with steps 10 to 40."""
    folder = tmp_path / "saved"
    count(40, f"--checkpoint_dir={folder}", "--checkpoint_every=10", "--checkpoint_keep=4").wait().assert_finished()
    return folder


@pytest.fixture
def read_only(script):
    return {"launcher": [sys.executable, script(READ_ONLY, "read_only.py")], "READ_ONLY": "saved"}


def steps_in(folder):
    return sorted(int(path.name[5:13]) for path in folder.glob("step_*"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def resumed_at(run):
    return [event["step"] for event in run.wait().assert_finished().events("resumed")]


def hold_at(run, step):
    wait_for((run.folder / f"at_{step}").exists)


def test_one_checkpoint_is_no_folder_of_them(count, saved, tmp_path):
    shutil.copytree(saved / "step_00000020", tmp_path / "renamed")
    before = contents(tmp_path / "saved")
    paths = ["saved/latest", "saved/step_00000020/", "saved/step_00000077", "saved/latest/more", "renamed"]
    for run in [count(50, f"--checkpoint_dir={tmp_path}/{path}") for path in paths]:
        assert run.wait().code == 2 and "--resume_from=" in run.console
    assert contents(saved) == before and not (saved / "step_00000077").exists()
    (tmp_path / "link").symlink_to(saved / "step_00000020")
    assert f"--checkpoint_dir={saved}\n" in count(50, f"--checkpoint_dir={tmp_path / 'link'}").wait().console


def test_going_back_keeps_the_source_and_the_later_ones_and_happens_once(count, saved):
    before = contents(saved / "step_00000020")
    flags = [f"--checkpoint_dir={saved}", "--checkpoint_every=5", "--checkpoint_keep=1"]
    flags += [f"--resume_from={saved / 'step_00000020'}"]
    assert resumed_at(count(30, *flags, FACTOR="2")) == [20]
    (aside,) = saved.glob("set_aside_*")
    assert (steps_in(saved), steps_in(aside)) == ([20, 30], [30, 40])
    assert rankguard.load(aside)["total"] == sum(range(40))
    assert resumed_at(requeued := count(35, *flags, FACTOR="2")) == [30]
    assert "has been back to --resume_from already" in requeued.console
    assert rankguard.load(saved / "latest")["total"] == sum(range(20)) + 2 * sum(range(20, 35))
    assert contents(saved / "step_00000020") == before and list(saved.glob("set_aside_*")) == [aside]


@long
@pytest.mark.parametrize("source", ["saved", "saved/latest"])
def test_a_branch_goes_on_from_its_own_whatever_becomes_of_its_source(count, saved, tmp_path, source):
    before = contents(saved)
    flags = [f"--checkpoint_dir={tmp_path / 'branch'}", f"--resume_from={tmp_path / source}"]
    assert resumed_at(count(45, *flags, FACTOR="0")) == [40]
    assert contents(saved) == before
    assert resumed_at(count(60, f"--checkpoint_dir={saved}")) == [40]
    assert resumed_at(count(50, *flags, FACTOR="0")) == [45]
    shutil.rmtree(saved)
    assert resumed_at(count(55, *flags, FACTOR="0")) == [50]
    assert rankguard.load(tmp_path / "branch")["total"] == sum(range(40))


@long
def test_a_source_that_cannot_be_used_moves_nothing(count, saved, tmp_path):
    (saved / "step_00000020/rank_1.safetensors").write_bytes(b"")
    rankguard.save(tmp_path / "export", {"total": 0})
    before = contents(saved)
    for source, said in [
        ("saved/step_00000020", "20 is damaged: "),
        ("typo", "does not exist"),
        ("export", "no state"),
    ]:
        run = count(50, f"--checkpoint_dir={saved}", f"--resume_from={tmp_path / source}").wait()
        assert run.code == 2 and "--resume_from: " in run.console and said in run.console
    assert contents(saved) == before


def test_a_script_that_cannot_take_the_source_moves_nothing(launch, script, saved):
    before = contents(saved)
    flags = ["--worker_num=2", f"--checkpoint_dir={saved}", f"--resume_from={saved / 'step_00000010'}"]
    other_items = launch(*flags, script(COUNTER.replace("total", "count")), 50)
    assert other_items.code == 1 and "'total'" in other_items.console
    for source in ("print('training')", "exec('pass')"):  # the second cannot be judged by reading it
        no_api = launch(*flags, script(source))
        assert no_api.code == 2 and "--resume_from gives its state only to a resilient function" in no_api.console
    logs_inside = launch(*flags, f"--log_dir={saved / 'step_00000010/logs'}", script(COUNTER), 50)
    assert logs_inside.code == 2 and "lies in the checkpoint" in logs_inside.console
    assert contents(saved) == before


@long
def test_a_fault_before_the_first_save_goes_back_to_the_source(count, saved):
    flags = [f"--resume_from={saved / 'step_00000010'}", "--checkpoint_dir=own", "--inject=exit:0:12,exit:1:12"]
    run = count(15, *flags, "--snapshot_every=off").wait().assert_finished()
    assert run.recoveries()[-1][1] == 10
    assert rankguard.load(run.folder / "own")["total"] == sum(range(15))


@pytest.mark.parametrize("folders", ["saved", pytest.param("saved logs/checkpoints", marks=long)])
def test_a_last_save_that_fails_goes_elsewhere_and_is_no_success(count, read_only, tmp_path, folders):
    flags = [f"--checkpoint_dir={tmp_path / 'saved'}", "--checkpoint_every=10"]
    run = count(15, *flags, HOLD="12", TMPDIR=str(tmp_path), **read_only | {"READ_ONLY": folders})
    wait_for(run.saved_steps)
    (run.folder / "read-only").touch()
    (run.folder / "go_12").touch()
    assert run.wait().code == 1
    flag = shlex.split(run.verdict_line("saved"))[-1]
    assert flag.startswith(f"--resume_from={run.folder / 'logs' if folders == 'saved' else tmp_path / 'rankguard_'}")
    assert rankguard.load(flag.partition("=")[2])["total"] == sum(range(15))
    assert resumed_at(count(20, *flags, flag)) == [15]
    assert steps_in(tmp_path / "saved") == [10, 20]


def test_a_stop_whose_save_fails_leaves_the_job_running(count, read_only, tmp_path):
    run = count(10**9, f"--checkpoint_dir={tmp_path / 'saved'}", HOLD="3", **read_only)
    hold_at(run, 3)
    (run.folder / "read-only").touch()
    (run.folder / "go_3").touch()
    stop = run.command("stop", "logs")
    assert "not saved, so the job goes on: Read-only file system" in stop.communicate()[0] and stop.returncode == 1
    (run.folder / "read-only").unlink()
    assert (run.command("stop", "logs").wait(), run.wait().code) == (0, 75)
    (failed,) = run.events("checkpoint_failed")
    (step,) = run.saved_steps()
    assert step > failed["step"] and rankguard.load(tmp_path / "saved")["total"] == sum(range(step))


@long
def test_on_save_that_cannot_write_costs_the_checkpoint_and_not_the_job(count, tmp_path):
    run = count(9, f"--checkpoint_dir={tmp_path / 'disk/saved'}", "--checkpoint_every=4", HOLD="2", NOTES="1")
    hold_at(run, 2)
    (tmp_path / "disk").rename(tmp_path / "gone")
    (tmp_path / "disk").symlink_to("/dev/null")
    (run.folder / "go_2").touch()
    assert (run.wait().code, run.blamed(), run.saved_steps()) == (1, [], [9])
    assert any("lacks the files of on_save" in warning for warning in run.warnings())


def test_a_copy_without_links_goes_on_as_the_original_would(count, saved, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy", symlinks=False)
    flags = [f"--checkpoint_dir={copy}", "--checkpoint_every=10", "--checkpoint_keep=3"]
    assert resumed_at(count(60, *flags)) == [40]
    assert steps_in(copy) == [40, 50, 60] and [path.name for path in copy.glob(".*")] == [".lock"]
    assert rankguard.load(copy / "latest")["total"] == sum(range(60))


def test_a_folder_that_is_removed_comes_back_with_its_lock(count, tmp_path):
    flags = [f"--checkpoint_dir={tmp_path / 'saved'}", "--checkpoint_every=5"]
    run = count(12, *flags, HOLD="7")
    wait_for(run.saved_steps)
    (tmp_path / "saved").rename(tmp_path / "gone")
    wait_for((tmp_path / "saved/.lock").exists)
    second = count(12, *flags).wait()
    assert second.code == 2 and "another job is writing" in second.console
    (run.folder / "go_7").touch()
    assert run.wait().assert_finished().saved_steps() == [5, 10, 12]


@long
def test_a_folder_that_another_job_has_filled_is_left_alone(count, saved, tmp_path):
    (link := tmp_path / "link").symlink_to("own")
    (tmp_path / "own").mkdir()
    run = count(50, f"--checkpoint_dir={link}", "--checkpoint_keep=1", HOLD="7")
    hold_at(run, 7)
    before = contents(saved)
    (tmp_path / "new").symlink_to("saved")
    (tmp_path / "new").rename(link)
    (run.folder / "go_7").touch()
    assert run.wait().code == 1 and "another job has written" in run.events("checkpoint_failed")[0]["message"]
    assert contents(saved) == before


@long
def test_hosts_go_back_together_and_outlast_the_removal_of_their_folder(cluster, script, saved):
    flags = [f"--checkpoint_dir={saved}", f"--resume_from={saved / 'step_00000020'}", "--checkpoint_every=5"]
    cluster.plan(script(COUNTER), 32, flags=flags, HOLD="27")
    runs = [cluster.start(name, size=1, total=2) for name in "ab"]
    wait_for(runs[0].saved_steps)
    assert steps_in(saved) == [10, 20, 25]
    saved.rename(saved.with_name("gone"))
    for run in runs:
        (run.folder / "go_27").touch()
    assert [run.wait().code for run in runs] == [0, 0]
    assert steps_in(saved) == [30, 32] and rankguard.load(saved)["total"] == sum(range(32))


@long
def test_hosts_may_know_their_source_by_different_names(cluster, script, saved, tmp_path):
    cluster.plan(script(COUNTER), 25, flags=[f"--checkpoint_dir={tmp_path / 'branch'}"])
    sources = {"a": saved / "step_00000020", "b": shutil.copytree(saved / "step_00000020", tmp_path / "best")}
    runs = [cluster.start(name, f"--resume_from={source}", size=1, total=2) for name, source in sources.items()]
    assert [resumed_at(run) for run in runs] == [[20], [20]]
    assert rankguard.load(tmp_path / "branch")["total"] == sum(range(25))


@long
@pytest.mark.parametrize(
    ("steps", "said"), [(20, "the hosts find different checkpoints of the name"), (30, "not all hosts find")]
)
def test_hosts_with_different_sources_are_refused_and_move_nothing(cluster, count, script, saved, steps, said):
    other = saved.with_name("other")
    count(steps, f"--checkpoint_dir={other}", FACTOR="2").wait().assert_finished()
    before = contents(saved)
    cluster.plan(script(COUNTER), 50, flags=[f"--checkpoint_dir={saved}"])
    sources = {"a": saved / "step_00000020", "b": other}
    for run in [cluster.start(name, f"--resume_from={source}", size=1, total=2) for name, source in sources.items()]:
        assert run.wait().code == 2 and f"--resume_from: {said} step_00000020" in run.console
    assert contents(saved) == before
