"""No worker is forked from a process that has started the CUDA driver."""

import subprocess
from pathlib import Path

import pytest
from launching import JOBS, wait_for, with_path

STARTS_DRIVER = 'import ctypes; ctypes.CDLL("libcuda.so.1").cuInit(0)'
SCRIPT = """
    import ctypes, sys
    import faults, rankguard
    shared = [name for name in sys.modules if name.startswith("compiler.")]
    import compiler.parser, compiler.benchmarks, compiler.tuning
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0, "cannot initialize CUDA in a forked process"
    faults.trace("began", shared=shared)

    @rankguard.resilient(framework="numpy")
    def train(job):
        for step in job.steps(4):
            faults.at("top", step)

    train()
"""


@pytest.fixture
def site(tmp_path):
    (package := tmp_path / "site/compiler").mkdir(parents=True)
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1", source], check=True
    )
    (package / "__init__.py").write_text('import ctypes; ctypes.CDLL("libcuda.so.1")')  # as torch does
    (package / "parser.py").touch()
    (package / "benchmarks.py").write_text(STARTS_DRIVER)
    (package / "tuning.py").write_text("import compiler.benchmarks")
    return {"PYTHONPATH": with_path(package.parent, JOBS), "LD_LIBRARY_PATH": str(tmp_path)}


def test_a_module_that_starts_the_driver_is_left_to_each_worker(start, script, site):
    faults = [("hold", 0, "top", 2), ("exit", 0, "top", 3)]
    run = start("--worker_num=2", "--preload=compiler", script(SCRIPT), faults=faults, **site)
    log = run.folder / "logs/scheduler.log"
    wait_for(lambda: log.exists() and "the standby" in log.read_text())
    (run.folder / "go").touch()
    run.wait().assert_finished()
    assert (run.blamed(), run.warnings()) == ([("exit", 0)], [])
    assert "import of compiler.benchmarks to each worker, since it starts a driver" in log.read_text()
    assert "waits for a rank: the script calls openat on /dev/zero" in log.read_text()
    assert [entry["shared"] for entry in run.traced("began")] == [[], [], ["compiler.parser"]]


@pytest.mark.long
def test_workers_are_fresh_if_a_preloaded_module_starts_the_driver(launch, script, site):
    run = launch("--preload=compiler.benchmarks", script(SCRIPT), faults=[("exit", 0, "top", 2)], **site)
    (warning,) = run.assert_finished().warnings()
    assert warning.endswith("importing compiler.benchmarks starts the CUDA driver")
