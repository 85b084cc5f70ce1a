import launching
import pytest
from launching import JOBS, results_in


@pytest.fixture(scope="session")
def without_taking_rank(tmp_path_factory):
    """What jobs/scheduled.py ends in, on four ranks of one host."""
    (folder := tmp_path_factory.mktemp("without_taking_rank")).joinpath("go").touch()
    launching.start(folder, "--worker_num=4", "--no_preload", JOBS / "scheduled.py").wait().assert_finished()
    results = results_in(folder, "scheduled")
    assert len(results) == 4
    return results
