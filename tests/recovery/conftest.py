import fcntl
import os

import pytest
from launching import JOBS, results_in, torchrun

RANKS = 4
LAYOUTS = ("fsdp", "hsdp", "tensor_parallel", "fsdp_over_tensor_parallel", "zero", "experts", "pipeline", "ddp")


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Each recipe's result on each rank, from plain loops under torchrun."""
    folder = tmp_path_factory.getbasetemp()
    folder = (folder.parent if os.environ.get("PYTEST_XDIST_WORKER") else folder) / "reference"  # one for all workers
    folder.mkdir(exist_ok=True)

    def results(name):
        with (folder / f"{name in LAYOUTS}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not results_in(folder, name):
                torchrun(folder, RANKS, JOBS / "plain.py", *LAYOUTS * (name in LAYOUTS))
        return results_in(folder, name)

    return results


@pytest.fixture
def train(launch, reference):
    """Runs a recipe through some faults, and asserts that they struck and that the bits are torchrun's."""

    def run_recipe(name, *faults, flags=(), **variables):
        run = launch(f"--worker_num={RANKS}", *flags, JOBS / "protected.py", name, faults=faults, **variables)
        run.assert_finished()
        assert len(reference(name)) == RANKS
        assert results_in(run.folder, name) == reference(name), run.console[-6000:]
        return run

    return run_recipe


@pytest.fixture
def begin(start):
    """Starts the standard recipe, which has 40 steps, and does not wait for it."""

    def start_standard(*flags, faults=(), **variables):
        return start(f"--worker_num={RANKS}", *flags, JOBS / "protected.py", "standard", faults=faults, **variables)

    return start_standard


@pytest.fixture
def resume(train):
    """Goes on from a folder, asserts that the bits are torchrun's, and returns the step that it resumed at."""

    def run_from(folder):
        (event,) = train("standard", flags=[f"--checkpoint_dir={folder}"]).events("resumed")
        return event["step"]

    return run_from
