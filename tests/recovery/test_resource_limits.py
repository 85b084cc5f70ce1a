"""Jobs under `ulimit -f`, and in a cgroup with little memory."""

import sys

import pytest
from launching import RANKGUARD

# Its state is 8 MB.
JOB = """
    import os, pathlib, signal, sys, torch, rankguard

    def inject(name, step, now):
        if step == now and not os.path.exists(name):
            pathlib.Path(name).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    @rankguard.resilient
    def train(job):
        model = torch.nn.Linear(1000, 2000, bias=False)
        torch.nn.init.zeros_(model.weight)
        job.protect(model=model)
        for step, _ in job.batches(range(int(sys.argv[1]))):
            if "kill" in sys.argv:
                inject("killed", step, 3)
            if "leak" in sys.argv and step == 3:
                pathlib.Path("../memory.current").write_text("99000000")
                raise ValueError("a bug")
            with job.update():
                model.weight.data += step
        print("sum", model.weight.min().item(), model.weight.max().item())

    train()
"""
IN_A_CGROUP = """if True:
    import pathlib, sys
    from rankguard.cli.main import main
    from rankguard.common.memory import available_memory

    available_memory.__defaults__ = (pathlib.Path("..").resolve(),)
    sys.exit(main())
"""


def limited_to(kibibytes):
    return ["bash", "-c", f'ulimit -f {kibibytes} && exec "$@"', "bash", *RANKGUARD]


def test_a_file_limit_just_above_the_state_allows_snapshots_recovery_and_checkpoints(launch, script):
    flags = ["--snapshot_every=1", "--checkpoint_dir=../saved", script(JOB)]
    run = launch(*flags, 6, "kill", launcher=limited_to(8000)).assert_finished()
    assert ([source for source, _ in run.recoveries()], run.saved_steps(), run.warnings()) == (["snapshot"], [6], [])
    assert "sum 15.0 15.0" in run.console
    resumed = launch("--worker_num=2", *flags, 6, launcher=limited_to(8000)).assert_finished()
    assert resumed.events("resumed")[0]["step"] == 6 and resumed.console.count("sum 15.0 15.0") == 2
    refused = launch(*flags, 6, launcher=limited_to(7000))
    assert refused.code == 2 and "is 7,168,000; raise it with `ulimit -f`" in refused.console


def test_a_file_limit_below_the_state_is_named(launch, script):
    run = launch("--checkpoint_dir=saved", script(JOB), 2, launcher=limited_to(7000))
    assert "ulimit -f" in run.events("checkpoint_failed")[0]["message"] and not run.saved_steps()
    tiny = launch(script("", "empty.py"), launcher=limited_to(100))
    assert tiny.code == 2 and "ulimit -f" in tiny.console


def make_cgroup(folder, usage, cache=0):
    files = {
        "cgroup": "0::/\n",
        "mountinfo": f"2 1 0:2 / {folder} rw - cgroup2 cgroup2 rw\n",
        "memory.max": "100000000\n",
        "memory.current": f"{usage}\n",
        "memory.stat": f"inactive_file {cache}\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    return [sys.executable, "-c", IN_A_CGROUP]


@pytest.mark.parametrize(("cache", "fits"), [(0, False), pytest.param(50_000_000, True, marks=pytest.mark.long)])
def test_a_snapshot_that_the_cgroup_has_no_room_for_is_left_out(launch, script, tmp_path, cache, fits):
    launcher = make_cgroup(tmp_path, 90_000_000, cache)
    run = launch("--snapshot_every=1", script(JOB), 2, launcher=launcher).assert_finished()
    assert ["too little free memory" in warning for warning in run.warnings()] == ([] if fits else [True])


def test_a_job_that_fails_in_a_full_cgroup_saves_the_snapshot_that_it_has(launch, script, tmp_path):
    run = launch("--snapshot_every=2", script(JOB), 6, "leak", launcher=make_cgroup(tmp_path, 0))
    assert (run.code, run.saved_steps()) == (1, [2])
    assert any("newest snapshot serves" in text and "too little free memory" in text for text in run.warnings())
