import fcntl
import os

import pytest
from launching import JOBS, plain_jax, results_in, torchrun

RANKS = 4
LAYOUTS = ("fsdp", "hsdp", "tensor_parallel", "fsdp_over_tensor_parallel", "zero", "experts", "pipeline", "ddp")
FOR_NCCL = (
    "nccl_two_groups",
    "nccl_ring",
    "nccl_ring_in_batches",
    "nccl_graph",
    "nccl_graph_addresses",
    "nccl_reading",
    "nccl_late_wait",
    "nccl_tail",
)


def common_folder(tmp_path_factory, name):
    """One for all of pytest's workers."""
    folder = tmp_path_factory.getbasetemp()
    (folder := (folder.parent if os.environ.get("PYTEST_XDIST_WORKER") else folder) / name).mkdir(exist_ok=True)
    return folder


def variables_of(name):
    return {"JAX_NUM_CPU_DEVICES": "2"} if name == "grid" else {}


@pytest.fixture
def adapter():
    """`on_torch_and_jax` overrides it."""
    return "torch"


@pytest.fixture
def job(adapter, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(common_folder(tmp_path_factory, "compiled")))  # saves minutes
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    return JOBS / ("jax_protected.py" if adapter == "jax" else "protected.py")


@pytest.fixture
def reference(tmp_path_factory, adapter):
    """Each recipe's result on each rank, from plain loops under torchrun or in plain multi-process JAX."""
    folder = common_folder(tmp_path_factory, adapter)

    def results(name):
        together = next((names for names in (LAYOUTS, FOR_NCCL) if name in names), ())
        with (folder / f"{name if adapter == 'jax' else together[:1]}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if adapter == "jax" and not results_in(folder, name):
                plain_jax(folder, RANKS, name, **variables_of(name))
            elif not results_in(folder, name):
                torchrun(folder, RANKS, JOBS / "plain.py", *together)
        return results_in(folder, name)

    return results


@pytest.fixture
def train(launch, reference, job):
    """Runs a recipe through some faults, and asserts that they occurred and that the bits are the reference's."""

    def run_recipe(name, *faults, flags=(), **variables):
        run = launch(f"--worker_num={RANKS}", *flags, job, name, faults=faults, **variables_of(name), **variables)
        run.assert_finished()
        assert len(reference(name)) == RANKS
        assert results_in(run.folder, name) == reference(name), run.console[-6000:]
        return run

    return run_recipe


@pytest.fixture
def begin(start, job):
    """Starts the standard recipe, which has 40 steps, and does not wait for it."""

    def start_standard(*flags, faults=(), **variables):
        return start(f"--worker_num={RANKS}", *flags, job, "standard", faults=faults, **variables)

    return start_standard


@pytest.fixture
def resume(train):
    """Goes on from a folder, asserts that the bits are the reference's, and returns the step that it resumed at."""

    def run_from(folder):
        (event,) = train("standard", flags=[f"--checkpoint_dir={folder}"]).events("resumed")
        return event["step"]

    return run_from
