import contextlib
import signal
import textwrap

import launching
import pytest
from cluster import Cluster

# A shell starts a background job with SIGINT ignored, and every launcher would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as hosts:
        yield hosts


@pytest.fixture
def start(tmp_path):
    """Starts `rankguard run` in a folder of the test's own. Whatever still runs at the end is stopped."""
    runs = []

    def start_job(*arguments, **settings):
        runs.append(launching.start(tmp_path / f"run{len(runs)}", *arguments, **settings))
        return runs[-1]

    yield start_job
    for run in runs:
        run.stop()


@pytest.fixture
def launch(start):
    return lambda *arguments, **settings: start(*arguments, **settings).wait()


@pytest.fixture
def script(tmp_path):
    def write(source, name="script.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return tmp_path / name

    return write
