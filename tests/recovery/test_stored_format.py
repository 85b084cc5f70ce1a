"""What the first release stored still opens and resumes, and today's files have the same keys.

The names that are written out here are the file format. No rename in the code may change them.
"""

import json
import shutil
from pathlib import Path

import launching
import numpy as np
import pytest
import torch
from safetensors import safe_open

import rankguard
from rankguard.cli.main import main
from rankguard.proto import control_pb2 as pb
from rankguard.proto.enum_names import PHASE_NAMES, STAGE_NAMES

RELEASE = Path(__file__).parents[1] / "fixtures/release"
MIDDLE = "step_00000006"
COMMANDS = {
    "ddp": ("run", "ddp.py"),
    "fsdp": ("run", "fsdp.py"),
    "sharded_jax": ("run", "sharded_jax.py"),
    "trainer_torch": ("train", "trainer_torch.yaml"),
    "trainer_jax": ("train", "trainer_jax.yaml"),
}
JOBS = [
    "ddp",
    "trainer_torch",
    pytest.param("fsdp", marks=pytest.mark.long),
    pytest.param("sharded_jax", marks=pytest.mark.jax),
    pytest.param("trainer_jax", marks=pytest.mark.jax),
]
TRAINERS = [("trainer_torch", ".pt"), pytest.param("trainer_jax", ".jax", marks=pytest.mark.jax)]

MANIFEST = ["checksum", "format_version", "step", "world_size", "origin", "sources", "skipped_steps", "files", "shards"]
HEADER = ["mark", "step", "loop", "world_size", "notes", "skeletons", "holders", "tensors", "shards"]
NOTES = ["compared", "unvouched", "never_finite", "layouts", "partitioned", "exports", "framework"]
TRAINER_FILE = ["format_version", "step", "config", "model", "optimizer", "other", "trainer"]
PROGRESS = ["seed", "run", "optimizer", "settled", "drawn", "positions", "divisions", "last", "metric", "ranking"]
PLAN = ["config", "request", "probabilities", "pre_pass", "first_step", "unsettled", "run", "origin"]
REQUEST = ["restart", "init_model", "finetune", "model_branch", "use_pretrain_script", "output", "skip_neighbor_stat"]
# How the names begin of the tensors that a rank's file has gained since the release.
ADDED = (
    "own/follows/loops",
    "own/follows/observations",
    "own/follows/variables",
    "own/found/",
    "own/loader 0/attributes",
    "own/loader 0/batching",
    "own/loader 0/draws",
    "own/modes/options of ",
    "own/modes/set-up options of ",
    "own/wrapper 0/model",
)
# These are now saved for each item, with " of " and its key after the name.
BY_ITEM = {"own/follows/parameters", "own/modes/modules", "own/modes/wrappers"}


def run_job(folder, name, *flags):
    verb, file = COMMANDS[name]
    flags = ["--worker_num=2", "--checkpoint_dir=saved", "--checkpoint_every=6", *flags]
    return launching.start(folder, *flags, RELEASE / "jobs" / file, verb=verb).wait().assert_finished()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder of a job that today's code has run from start to end."""
    folders = {}

    def folder_of(name):
        if name not in folders:
            folders[name] = run_job(tmp_path_factory.mktemp(name), name).folder
        return folders[name]

    return folder_of


def bits(value):
    """A value in a form that == compares exactly."""
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [bits(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        array = np.asarray(value)
        return array.dtype.name, array.shape, array.tobytes()
    return value


def loaded(checkpoint):
    return [bits(rankguard.load(checkpoint, rank)) for rank in range(2)]


def rank_file(checkpoint, rank):
    """Its header, its tensors' names and its place in the loops, as the safetensors library reads them."""
    with safe_open(checkpoint / f"rank_{rank}.safetensors", "numpy") as file:
        return json.loads(file.metadata()["rankguard"]), set(file.keys()), file.get_tensor("own/cursor").tobytes()


def trainer_file(path):
    return torch.load(path, weights_only=True) if path.suffix == ".pt" else rankguard.load(path)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.ci
def test_a_job_resumes_and_ends_in_the_bits_of_an_unbroken_run(unbroken, tmp_path, name):
    shutil.copytree(RELEASE / name, tmp_path / "saved")
    run = run_job(tmp_path, name)
    assert [event["step"] for event in run.events("resumed")] == [6]
    assert (run.blamed(), run.warnings()) == ([], [])
    assert run.saved_steps()[-1] == 12
    assert loaded(tmp_path / "saved") == loaded(unbroken(name) / "saved")


@pytest.mark.parametrize("name", JOBS)
def test_load_gives_all_that_it_gives_of_a_new_checkpoint(unbroken, name):
    old = loaded(RELEASE / name)
    new = loaded(unbroken(name) / "saved" / MIDDLE)
    for items in new:  # the release did not record how each task's data was divided
        if "positions" in items:
            items["positions"] = [position[:2] for position in items["positions"]]
    assert old == new


@pytest.mark.parametrize("name", JOBS)
def test_a_new_checkpoint_has_the_stored_names(unbroken, name):
    checkpoint = unbroken(name) / "saved" / MIDDLE
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert list(manifest) == MANIFEST
    assert list(manifest["files"]) == ["rank_0.safetensors", "rank_1.safetensors"]
    assert list(manifest["files"]["rank_0.safetensors"]) == ["bytes", "xxh3_128"]
    pieces = [piece for row in manifest["shards"].values() for piece in row]
    assert {tuple(piece) for piece in pieces} == {("file", "dtype", "global_shape", "offset")}
    for rank in range(2):
        header, tensors, place = rank_file(checkpoint, rank)
        old_header, old_tensors, old_place = rank_file(RELEASE / name / MIDDLE, rank)
        assert (list(header), list(header["notes"])) == (HEADER, NOTES)
        kept = {tensor for tensor in tensors if not tensor.startswith(ADDED)}
        assert {tensor for tensor in kept if tensor.partition(" of ")[0] not in BY_ITEM} == old_tensors - BY_ITEM
        assert place == old_place
        for members in (header, old_header):  # the trainer's positions have gained a member
            members["skeletons"].pop("positions", None)
        assert header == old_header


@pytest.mark.parametrize(("name", "suffix"), TRAINERS)
def test_the_trainer_restarts_and_ends_in_the_bits_of_an_unbroken_run(unbroken, tmp_path, name, suffix):
    run = run_job(tmp_path, name, f"--restart={RELEASE / 'model.ckpt-6'}{suffix}")
    assert "steps 7 to 12" in run.console
    ours, theirs = (trainer_file(folder / f"model.ckpt-12{suffix}") for folder in (tmp_path, unbroken(name)))
    assert bits(ours) == bits(theirs)


@pytest.mark.parametrize(("name", "suffix"), TRAINERS)
def test_the_trainer_writes_the_stored_names(unbroken, name, suffix):
    old, new = (trainer_file(folder / f"model.ckpt-6{suffix}") for folder in (RELEASE, unbroken(name)))
    assert (list(new), list(new["trainer"])) == (TRAINER_FILE, PROGRESS)
    del new["trainer"]["divisions"]
    assert bits(new) == bits(old)
    plan = json.loads(rankguard.load(unbroken(name) / "saved")["plan"])
    assert (list(plan), list(plan["request"])) == (PLAN, REQUEST)


def test_status_and_report_read_the_event_log(tmp_path, capsys):
    logs = shutil.copytree(RELEASE / "logs", tmp_path / "logs")
    assert main(["status", str(logs), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    (incident,) = status["incidents"]
    assert (status["state"], status["step"], status["checkpoint"]["step"]) == ("finished", 12, 12)
    assert [incident[key] for key in ("kind", "rank", "step", "source", "steps_lost")] == ["exit", 1, 9, "replica", 0]
    assert main(["report", str(logs)]) == 0
    page = (logs / "report.html").read_text()
    assert "ddp.py" in page
    assert "was killed by SIGKILL" in page


@pytest.mark.long
def test_a_new_event_log_has_the_stored_names(tmp_path):
    def names_in(events):
        return {(event["event"], event.get("name"), event.get("source"), key) for event in events for key in event}

    run = run_job(tmp_path, "ddp", "--inject=exit:1:9")
    assert names_in(launching.events_in(RELEASE / "logs")) <= names_in(run.events())


def test_every_stage_and_phase_keeps_its_public_name():
    stages = ["stop", "clean", "rebuild_group", "repair", "resume"]
    phases = ["setup", "load", "step", "work", "gate", "update", "tail", "recovery", "saving", "paused"]
    assert [STAGE_NAMES[number] for number in pb.Stage.values()] == stages
    assert [PHASE_NAMES[number] for number in pb.Phase.values()] == phases
