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
