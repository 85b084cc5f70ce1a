"""Real jobs write their frozen weights once, and go on from such checkpoints to the same bits."""

import hashlib
import shutil

import pytest
from launching import JOBS, results_in

import rankguard

JOB = JOBS / "frozen_base.py"
LAYER = 4 * 256 * 256


def flags_for(folder):
    return [f"--checkpoint_dir={folder}", "--checkpoint_every=2", "--checkpoint_keep=99"]


def new_bytes(folder):
    """Of each checkpoint in turn, those that no older one has."""
    seen = set()
    sizes = []
    for checkpoint in sorted(folder.glob("step_*")):
        files = {(path.stat().st_ino, path.stat().st_size) for path in checkpoint.iterdir() if path.is_file()}
        sizes.append(sum(size for _, size in files - seen))
        seen |= files
    return sizes


def digest_of(checkpoint):
    weights = rankguard.load(checkpoint)["model"].values()
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights)).hexdigest()


def test_a_job_writes_them_once_through_a_kill_a_hidden_write_and_a_new_launch(launch, tmp_path):
    saved = tmp_path / "saved"
    kill = [("kill", 1, "forward", 3)]
    first = launch("--worker_num=2", *flags_for(saved), JOB, "ddp", 8, faults=kill, TEST_WRITE_AT="4").assert_finished()
    assert first.warnings() == []
    assert [size // LAYER for size in new_bytes(saved)] == [8, 0, 1, 1]
    assert [event["linked_bytes"] // LAYER for event in first.events("checkpoint_saved")] == [0, 8, 8, 8]
    assert digest_of(saved) == results_in(first.folder, "frozen")[0]

    shutil.copytree(saved / "step_00000006", tmp_path / "alone/step_00000006")
    shutil.rmtree(saved)
    second = launch("--worker_num=2", *flags_for(tmp_path / "alone"), JOB, "ddp", 10).assert_finished()
    assert [event["step"] for event in second.events("resumed")] == [6]
    assert [size // LAYER for size in new_bytes(tmp_path / "alone")] == [9, 1, 0]
    assert digest_of(tmp_path / "alone/step_00000008") == results_in(first.folder, "frozen")[0]


@pytest.mark.long
@pytest.mark.parametrize(("layout", "rewritten"), [("ddp", 0), ("fsdp", 8)])
def test_another_number_of_ranks_rewrites_only_shards(launch, tmp_path, layout, rewritten):
    saved = tmp_path / "saved"
    for ranks, steps in ((2, 4), (3, 8)):
        run = launch(f"--worker_num={ranks}", *flags_for(saved), JOB, layout, steps).assert_finished()
        assert digest_of(saved) == results_in(run.folder, "frozen")[0]
    assert [size // LAYER for size in new_bytes(saved)] == [8, 0, rewritten, 0]


@pytest.mark.long
def test_several_hosts_link_their_own_shares(cluster, tmp_path):
    saved = tmp_path / "saved"
    for steps in (6, 10):
        cluster.plan(JOB, "ddp", steps, flags=flags_for(saved))
        hosts = [cluster.start(f"host{node}_{steps}", f"--node_rank={node}", size=1, total=2) for node in range(2)]
        assert [host.wait().code for host in hosts] == [0, 0]
        assert digest_of(saved) == results_in(cluster.folder, "frozen")[0]
    assert [size // LAYER for size in new_bytes(saved)] == [8, 0, 0, 0, 0]
