"""One run and each point once, as TensorBoard and wandb read the files."""

import json
import select
import socket
import subprocess
import sys

import pytest
from launching import JOBS, environment_for
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

from rankguard import UsageError
from rankguard.trackers import TensorBoardRun, WandbRun

FAULTS = [
    ("exit", 0, "logged", 1),
    ("user", 1, "logged", 2),
    ("exit", 0, "work", 6),
    *[("result", 0, "logged", 11)] * 2,  # the second goes back to the snapshot
    ("exit", 0, "end", None),
]


def tensorboard_points(folder):
    runs = EventMultiplexer(size_guidance={"tensors": 0}).AddRunsFromDirectory(str(folder)).Reload()
    assert list(runs.Runs()) == ["."]
    names = runs.Runs()["."]["tensors"]
    return sorted((name, one.step, one.tensor_proto.float_val[0]) for name in names for one in runs.Tensors(".", name))


def wandb_records(path):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
    environment = environment_for(path.parent, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    return list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))


@pytest.mark.parametrize(
    "form",
    [["attempt"], pytest.param([], marks=pytest.mark.long), pytest.param(["inside"], marks=pytest.mark.long)],
    ids=["with job.attempt()", "without", "made in each attempt"],
)
def test_kills_of_rank_0_and_a_roll_back(launch, form):
    with socket.create_server(("127.0.0.1", 0)) as server:  # it stands for wandb's servers and for a proxy
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        variables = dict.fromkeys(("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"), url)
        run = launch("--worker_num=2", "--snapshot_every=4", JOBS / "tracked.py", *form, faults=FAULTS, **variables)
        assert not select.select([server], [], [], 0)[0]
    assert ("snapshot", 8) in run.assert_finished().recoveries()
    assert all(event["exact"] for event in run.events("recovered"))
    logged = {(one["name"], one["step"]): one["value"] for one in run.traced("logged") if one["rank"] == 0}
    assert len(logged) == 12 + 4
    points = sorted((*place, value) for place, value in logged.items())

    assert tensorboard_points(run.folder / "run") == points

    (path,) = (run.folder / "run/wandb").glob("offline-run-*/*.wandb")
    assert {other.name for other in run.folder.rglob("*.wandb")} == {path.name}
    records = wandb_records(path)
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    assert sorted((name, row["_step"], row[name]) for row in rows for name in row if name[0] != "_") == points
    assert [record["exit"]["exit_code"] for record in records if record["type"] == "exit"] == [0]


def test_a_later_job_goes_on_from_its_step_after_a_line_that_was_cut_short(tmp_path):
    for steps, value in ((range(6), 1), (range(3, 5), 2)):
        tracker = TensorBoardRun(tmp_path)
        for step in steps:
            tracker.log({"loss": value}, step)
        tracker.close()
        with (tmp_path / "tensorboard-journal.jsonl").open("a") as journal:
            journal.write('\n{"step": 0, "ti')
    assert tensorboard_points(tmp_path) == [("loss", step, 1 + (step >= 3)) for step in range(5)]


def test_bad_input_writes_nothing(tmp_path):
    tracker = TensorBoardRun(tmp_path)
    with pytest.raises(UsageError, match="cannot log 'sizes', which is not one number"):
        tracker.log({"loss": 1, "sizes": [1, 2]}, 0)
    with pytest.raises(UsageError, match="step must be a whole number"):
        tracker.log({"loss": 1}, 0.5)
    with pytest.raises(UsageError, match="takes no 'mode'"):
        WandbRun(tmp_path, mode="online")
    assert not list(tmp_path.iterdir())
