import pytest
from launching import JOBS, results_in, torchrun

RANKS = 4


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Each recipe's result on each rank, from plain loops under torchrun."""
    folder = tmp_path_factory.mktemp("reference")
    torchrun(folder, RANKS, JOBS / "plain.py")
    return lambda name: results_in(folder, name)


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
