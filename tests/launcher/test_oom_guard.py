"""The guard against a cgroup that is killed as a whole. Processes are real, and the cgroup is a plain folder."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from launching import JOBS, results_in, wait_for
from launching import start as start_in

from rankguard.launcher.system.oom_guard import OomGuard, Reading, is_about_to_run_out

long = pytest.mark.long
MIB = 1 << 20
LIMIT = 4096
JOB = ["--worker_num=2", "--no_preload", JOBS / "numpy_job.py"]


class Cgroup:
    """Sizes are in MiB."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "cgroup").write_text("0::/pod/container\n")
        (folder / "mountinfo").write_text(f"2 1 0:2 / {folder} rw - cgroup2 cgroup2 rw\n")
        (folder / "pod/container").mkdir(parents=True)
        self.set({"oom.group": 1, "max": LIMIT * MIB, "stat": "anon 0", "current": 0})

    def set(self, files, group="pod/container"):
        for name, value in files.items():
            (self.folder / "draft").write_text(f"{value}\n")
            (self.folder / "draft").replace(self.folder / group / f"memory.{name}")

    def fill(self):
        self.set({"current": (LIMIT - 1) * MIB})

    def room(self):
        reading = OomGuard(list, print, self.folder).read()
        return reading and reading.room // MIB


@pytest.fixture
def cgroup(tmp_path):
    (tmp_path / "cgroups").mkdir()
    return Cgroup(tmp_path / "cgroups")


@pytest.fixture
def guarded(start, script, cgroup):
    """Starts a launcher that takes the folder for its cgroup, and leaves a file for each room that it has acted on."""
    source = f"""
        import pathlib, runpy, rankguard.launcher.system.oom_guard as guard

        folder, decide = pathlib.Path({str(cgroup.folder)!r}), guard.is_about_to_run_out

        def decide_and_tell(before, now):
            (folder / f"seen_{{before.room >> 20}}").touch()
            return decide(before, now)

        guard.OomGuard.__init__.__defaults__ = (folder,)
        guard.is_about_to_run_out = decide_and_tell
        runpy.run_module("rankguard", run_name="__main__")
    """
    launcher = [sys.executable, script(source, "launcher.py")]
    return lambda *arguments, **settings: start(*arguments, launcher=launcher, **settings)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return results_in(start_in(tmp_path_factory.mktemp("unbroken"), *JOB).wait().assert_finished().folder, "numpy_job")


@pytest.mark.parametrize(
    ("own", "above", "room"),
    [
        ({}, {}, 96),
        ({"stat": f"active_file {900 * MIB}\ninactive_file {100 * MIB}\nshmem {500 * MIB}"}, {}, 1096),
        ({"high": 1000 * MIB}, {}, 96),
        ({"swap.max": 0, "swap.current": 0}, {}, 96),
        ({"swap.max": 300 * MIB, "swap.current": 100 * MIB}, {}, 296),
        ({"swap.max": "max", "swap.current": 0}, {}, 1096),
        ({"max": "max"}, {"max": 4010 * MIB}, 10),
        ({"oom.group": 0}, {"oom.group": 1, "max": 5000 * MIB}, 1000),
        ({"oom.group": 0}, {"max": 4010 * MIB}, None),
        ({"max": "max"}, {}, None),
        ({"stat": ""}, {}, None),
    ],
)
def test_the_room_is_that_until_the_kernel_would_kill_all(cgroup, monkeypatch, own, above, room):
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=1000 * MIB))
    cgroup.set({"current": 4000 * MIB} | own)
    cgroup.set({"current": 4000 * MIB, "stat": "anon 0"} | above, "pod")
    assert cgroup.room() == room


@pytest.mark.parametrize(
    ("before", "now", "is_snapshot", "kills"),
    [
        pytest.param(31, 30, False, True, id="a slow leak"),
        pytest.param(41, 40, False, False, id="a slow leak with room left"),
        pytest.param(220, 200, False, False, id="2 GB/s that 0.1 s leave room for"),
        pytest.param(200, 180, False, True, id="2 GB/s"),
        pytest.param(200, 180, True, False, id="a snapshot that fits"),
        pytest.param(40, 20, True, True, id="shared memory that does not fit"),
        pytest.param(2000, 300, False, False, id="a burst far from the limit"),
        pytest.param(10, 10, False, False, id="a job that stays"),
        pytest.param(5, 10, False, False, id="a job that shrinks"),
    ],
)
def test_only_a_job_that_is_about_to_reach_the_limit_loses_a_process(before, now, is_snapshot, kills):
    first = Reading(before * MIB, LIMIT * MIB, private=0, time=0.0)
    second = Reading(now * MIB, LIMIT * MIB, private=0 if is_snapshot else (before - now) * MIB, time=0.01)
    assert is_about_to_run_out(first, second) == kills


def test_a_greedy_rank_is_replaced_alone_and_page_cache_costs_none(guarded, cgroup, unbroken):
    run = guarded("--no_standby", *JOB, faults=[("greedy", 1, "top", 5)])
    wait_for((run.folder / "grown").exists)
    cgroup.set({"stat": f"inactive_file {3000 * MIB}", "current": LIMIT * MIB})
    wait_for((cgroup.folder / "seen_3000").exists)
    assert not run.warnings()
    greedy = run.pids()[1]
    cgroup.set({"stat": f"inactive_file {MIB}"})
    assert results_in(run.wait().assert_finished().folder, "numpy_job") == unbroken
    assert (run.blamed(), run.started(), run.recoveries()) == ([("memory", 1)], [0, 1, 1], [("replica", 5)])
    assert "just before the memory limit" in run.events("fault")[0]["message"]
    (warning,) = run.warnings()
    assert f"process {greedy} of rank 1 is killed" in warning


@long
def test_the_standby_goes_before_any_rank(guarded, cgroup, script):
    path = script("""
        import pathlib, time, rankguard

        @rankguard.resilient(framework="numpy")
        def train(job):
            held = b"x" * (100 << 20)
            job.ignore("held")
            for step in job.steps(5):
                while step == 3 and not pathlib.Path("go").exists():
                    time.sleep(0.005)
                with job.update():
                    pass

        train()
    """)
    run = guarded("--worker_num=2", "--no_preload", path)

    def is_standby(process):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n"

    wait_for(lambda: any(map(is_standby, run.descendants())))
    cgroup.fill()
    (warning,) = wait_for(run.warnings)
    (run.folder / "go").touch()
    assert "of the standby is killed" in warning and not run.wait().assert_finished().blamed()


@long
def test_a_greedy_loader_worker_goes_and_its_rank_keeps_its_process(guarded, cgroup, script):
    path = script(f"""
        import sys
        import torch, rankguard
        sys.path.append({str(JOBS)!r})
        import faults

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 12

            def __getitem__(self, index):
                faults.at("item", index)
                return index

        @rankguard.resilient
        def train(job):
            state = job.protect(total=0)
            for _, batch in job.batches(torch.utils.data.DataLoader(Data(), num_workers=1), epochs=1):
                with job.update():
                    state.total += int(batch)
            assert state.total == 66

        train()
    """)
    run = guarded("--worker_num=2", "--no_standby", path, faults=[("greedy", 1, "item", 6)])
    wait_for((run.folder / "grown").exists)
    cgroup.fill()
    assert (run.wait().assert_finished().blamed(), run.started()) == ([("memory", 1)], [0, 1])


@long
@pytest.mark.parametrize("start_it", ["{}; exit $?", "setsid --wait {} || exit 3"])
def test_a_process_that_the_task_has_started_is_found(guarded, cgroup, start_it):
    greedy = f"{sys.executable} -c 'import faults; faults.at(\"start\")'"
    flags = ["--max_restarts=0", "sh", "-c", start_it.format(greedy)]
    run = guarded(*flags, faults=[("greedy", 0, "start", None)], PYTHONPATH=f"{JOBS}:{JOBS.parents[1]}")
    wait_for((run.folder / "grown").exists)
    wait_for((cgroup.folder / f"seen_{LIMIT}").exists)
    cgroup.fill()
    assert run.wait().code == 1 and run.blamed() == [("memory", 0)]
    assert "raise the job's memory limit" in run.verdict_line("hint")
