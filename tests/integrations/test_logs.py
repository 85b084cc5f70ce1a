"""The trainers' own loggers leave what they leave under torchrun, as TensorBoard, wandb and a CSV reader see it."""

import csv
import itertools
import json
import os
import select
import socket
import subprocess
import sys

import pytest
from launching import JOBS, json_lines, start, torchrun
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from torch.utils.tensorboard import SummaryWriter

from rankguard.integrations.logs import Logs

TIMES = ("runtime", "_per_second", "_timestamp")
ROLL_BACK = [("result", 0, "forward", 10)] * 2  # the second goes back to the snapshot


@pytest.fixture(autouse=True)
def no_connection(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:  # it stands for wandb's servers and for a proxy
        for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "offline")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        yield
        assert not select.select([server], [], [], 0)[0]


def tensorboard_runs(folder):
    """Each run's points in the order of the files. The text of the arguments has paths in it."""
    runs = EventMultiplexer(size_guidance={"tensors": 0}, tensor_size_guidance={"images": 0})
    runs.AddRunsFromDirectory(str(folder)).Reload()
    return [
        {
            name: [
                (one.step, None if name.endswith((*TIMES, "args/text_summary")) else one.tensor_proto)
                for one in runs.Tensors(run, name)
            ]
            for name in tags["tensors"]
        }
        for run, tags in sorted(runs.Runs().items())
    ]


def wandb_run(folder):
    """The rows and the axes."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    output = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "inspect", "--json", path])
    records = list(map(json.loads, output.splitlines()))
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    assert [record["exit"]["exit_code"] for record in records if record["type"] == "exit"] == [0]
    for row in rows:
        for name in row.get("weights.filenames", ()):
            assert (path.parent / "files" / name).is_file()
    axes = {json.dumps(record["metric"], sort_keys=True) for record in records if record["type"] == "metric"}
    return [{name: value for name, value in row.items() if not name.endswith(TIMES)} for row in rows], axes


def csv_files(folder):
    files = sorted(folder.rglob("metrics.csv"))
    return {str(path.relative_to(folder)): list(csv.DictReader(path.read_text().splitlines())) for path in files}


def versions(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*/version_*"))


def under_torchrun(tmp_path, job, words):
    (tmp_path / "plain").mkdir()
    torchrun(tmp_path / "plain", 2, JOBS / job, *words)
    return tmp_path / "plain/output"


def assert_rolled_back(run):
    assert "snapshot" in dict(run.assert_finished().recoveries())
    assert all(event["exact"] for event in run.events("recovered")), run.console


def best_checkpoint(output):
    """With wandb's run in place of its id."""
    (best,) = {entry["best"] for entry in json_lines(output.parent / "trace.jsonl") if entry["what"] == "end"}
    assert [str(path.relative_to(output)) for path in output.rglob("*.ckpt")] == [best]
    for path in output.glob("wandb/offline-run-*/*.wandb"):
        best = best.replace(path.stem.removeprefix("run-"), "id")
    return best


class Loop:
    """What `Logs` uses of a TrainerLoop. A later set-up shares `remembered` with the first."""

    def __init__(self, remembered):
        self.remembered = remembered

    def remember(self, name, compute):
        if name not in self.remembered:
            self.remembered[name] = compute()
        return self.remembered[name]

    def keep(self, name, read, write):
        self.save = read
        self.restore = write


@pytest.fixture
def wandb():
    import wandb

    yield wandb
    wandb.teardown()


def test_the_private_api_of_the_summary_writer_and_of_wandb(tmp_path, wandb):
    with SummaryWriter(tmp_path / "board") as other:
        other.add_scalar("another job's", 1, 0)
    (foreign,) = (tmp_path / "board").iterdir()
    foreign.rename(foreign.with_name("events.out.tfevents.1.elsewhere.1.0"))
    run = wandb.init(dir=tmp_path, config={"own": 1})
    run.log({"long": "x" * 100_000})  # it spans blocks of the run's file
    writer = SummaryWriter(tmp_path / "board")
    loop = Loop({})
    logs = Logs(loop)
    logs.add_summary_writer(writer)
    logs.start_wandb(lambda: run)

    def log(step, value):
        writer.add_scalar("loss", value, step)
        writer.add_scalars("both", {"first": value}, step)
        run.log({"loss": value}, step=step)

    log(1, 1)
    time = loop.save()
    log(2, 1)
    log(3, 1)
    loop.restore(time)
    log(2, 2)
    logs.close()
    writer.close()
    assert wandb.config["own"] == 1
    run.finish()
    assert wandb.run is None

    main, both = tensorboard_runs(tmp_path / "board")
    for points in (main["loss"], both["both"]):
        assert [(step, tensor.float_val[0]) for step, tensor in points] == [(1, 1), (2, 2)]
    assert len(main["another job's"]) == 1
    rows = [{"_step": 0, "long": "x" * 100_000}, {"_step": 1, "loss": 1}, {"_step": 2, "loss": 2}]
    assert wandb_run(tmp_path)[0] == rows


@pytest.mark.long
def test_a_later_process_resumes_the_first_ones_id(tmp_path, wandb, monkeypatch):
    """That is all that an online run gets. These are offline, since there is no server."""
    calls = []
    init = wandb.init
    monkeypatch.setattr(wandb, "init", lambda **arguments: calls.append(arguments) or init(**arguments))
    wandb.setup()  # its service starts with error reports off
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    remembered = {}
    ids = []
    for _ in range(2):
        Logs(Loop(remembered)).start_wandb(lambda: wandb.init(dir=tmp_path))
        ids.append(wandb.run.id)
        wandb.finish()
    assert calls == [{"dir": tmp_path}, {"dir": tmp_path, "id": ids[0], "resume": "allow"}]
    assert ids[0] == ids[1]
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


@pytest.mark.long
@pytest.mark.parametrize("words", [["plain"], ["early"], ["derived"]], ids=" and ".join)
def test_transformers(tmp_path, launch, words):
    plain = under_torchrun(tmp_path, "logged_transformers.py", words)
    faults = [("exit", 0, "logged", 2), ("communication", 1, "evaluated", 4), ("exit", 0, "evaluated", 8), *ROLL_BACK]
    faults += [("exit", 0, "update", 5), ("exit", 0, "train end", None)]
    options = ("--worker_num=2", "--snapshot_every=4", "--max_restarts=20")
    run = launch(*options, JOBS / "logged_transformers.py", "protect", *words, faults=faults)
    assert_rolled_back(run)
    assert len(tensorboard_runs(plain)[0]["train/loss"]) == 12
    assert tensorboard_runs(run.folder / "output") == tensorboard_runs(plain)
    assert len(wandb_run(plain)[0]) >= 12 + 3
    assert wandb_run(run.folder / "output") == wandb_run(plain)


@pytest.mark.long
@pytest.mark.parametrize("words", [["wandb"], ["early"], ["wandb", "early"], ["wandb", "derived"]], ids=" and ".join)
def test_lightning(tmp_path, launch, words):
    plain = under_torchrun(tmp_path, "logged_lightning.py", words)
    faults = [("exit", 0, "forward", 2), ("communication", 1, "evaluated", 4), ("exit", 0, "evaluated", 8), *ROLL_BACK]
    faults += [("exit", 0, "update", 5), ("exit", 1, "evaluation", 12), ("exit", 0, "train end", None)]
    options = ("--worker_num=2", "--snapshot_every=4", "--max_restarts=20")
    run = launch(*options, JOBS / "logged_lightning.py", "protect", *words, faults=faults)
    assert_rolled_back(run)
    output = run.folder / "output"
    assert versions(output) == versions(plain) == ["board/version_0", "csv/version_0"]
    assert len(tensorboard_runs(plain)[0]["validation_step"]) >= 6
    assert tensorboard_runs(output) == tensorboard_runs(plain)
    assert csv_files(output) == csv_files(plain) != {}
    assert best_checkpoint(output) == best_checkpoint(plain)
    if "wandb" in words:
        assert wandb_run(output) == wandb_run(plain)
    times = [entry for entry in run.traced("time") if entry["rank"] == 0]
    before_roll_back = itertools.takewhile(lambda entry: entry["step"] < 10, times)
    for earlier, later in itertools.combinations(before_roll_back, 2):
        assert later["step"] == earlier["step"] or later["seconds"] > earlier["seconds"]


@pytest.mark.long
@pytest.mark.parametrize("job", ["logged_transformers.py", "logged_lightning.py"])
def test_with_no_fault(tmp_path, launch, job):
    plain = under_torchrun(tmp_path, job, ["wandb"])
    output = launch("--worker_num=2", JOBS / job, "protect", "wandb").assert_finished().folder / "output"
    for read in (tensorboard_runs, csv_files, wandb_run):
        assert read(output) == read(plain)
    assert not (output / "replaced").exists()


@pytest.mark.long
def test_lightnings_default_logger_in_a_later_launch(tmp_path):
    plain = under_torchrun(tmp_path, "logged_lightning.py", ["default"])
    arguments = ("--worker_num=2", "--checkpoint_dir=saved", "--checkpoint_every=4", "--max_restarts=0")
    arguments += (JOBS / "logged_lightning.py", "protect", "default")
    faults = [("exit", rank, "forward", 10) for rank in (0, 1)]
    first = start(tmp_path / "job", *arguments, faults=faults).wait()
    assert first.code != 0
    assert first.saved_steps()
    assert len(tensorboard_runs(first.folder / "output")[0]["loss_step"]) == 10
    output = start(tmp_path / "job", *arguments).wait().assert_finished().folder / "output"
    assert [entry["step"] for entry in first.traced("time") if entry["rank"] == 0].count(0) == 1
    assert versions(output) == ["lightning_logs/version_0"]
    assert tensorboard_runs(output) == tensorboard_runs(plain)
    assert best_checkpoint(output) == best_checkpoint(plain)


@pytest.mark.long
def test_lightning_cli(launch):
    faults = [("exit", 0, "forward", 2), ("exit", 1, "forward", 5)]
    run = launch("--worker_num=2", JOBS / "logged_lightning_cli.py", "fit", "--trainer.max_epochs=2", faults=faults)
    assert run.assert_finished().started() == [0, 1, 0, 1]
    assert all(event["exact"] for event in run.events("recovered")), run.console
    assert versions(run.folder) == ["lightning_logs/version_0"]
    assert "max_epochs: 2" in (run.folder / "lightning_logs/version_0/config.yaml").read_text()
    assert [step for step, _ in tensorboard_runs(run.folder)[0]["loss"]] == list(range(8))
