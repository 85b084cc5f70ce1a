"""The format on disk, and a folder whose writer may die at any point."""

import json
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rankguard
from rankguard.state.disk.checkpoint_files import clear_receipts, seal, write_rank_files
from rankguard.state.disk.folder import Folder
from rankguard.state.disk.manifest import Lineage
from rankguard.state.disk.reading import read_checkpoint
from rankguard.state.format.finite import not_finite
from rankguard.state.format.rank_file import ItemMetadata, RankFile, RankFileHeader
from rankguard.state.format.tree import pack
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.files import Location
from rankguard.worker.frameworks.torch.state.tensors import host_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"


def rank_files_of(items, step=1, ranks=2):
    packed = {key: pack(value, host_tensors()) for key, value in items.items()}

    def rank_file(rank):
        header = RankFileHeader(step + 1, step, 0, ranks, ItemMetadata([key for key in items if key != "history"]))
        return np.concatenate(RankFile.of_rank(rank, header, packed, {"random": b"%d" % rank}).pieces())

    return [rank_file(rank) for rank in range(ranks)]


def write_checkpoint(draft, rank_files, step):
    write_rank_files(draft, dict(enumerate(rank_files)))
    assert seal(draft, step, len(rank_files), "launch-1", Lineage())
    clear_receipts(draft)


def save(path, step, keep=3, items=None):
    folder = Folder(path)
    draft = folder.draft(step, "launch-1")
    (draft / "user").mkdir(parents=True)
    (draft / "user/notes.txt").write_text("mine")
    write_checkpoint(draft, rank_files_of(items or {"w": torch.full([3], float(step))}, step), step)
    return publish(folder, draft, step, keep)


def publish(folder, draft, step, keep):
    final = folder.publish(draft, step)
    folder.move_link()
    folder.rotate(final, keep)
    return final


def test_the_files_are_safetensors_that_hold_each_tensor_once(tmp_path):
    weights = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "half": torch.randn(3, 5).bfloat16(),
        "wide": torch.randn(7, dtype=torch.float64),
        "big": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "none": torch.empty(0, 2),
        1: torch.tensor(1),
        "1": torch.tensor(True),
    }
    items = {"model": weights, "history": [np.arange(3), b"raw", torch.eye(2).to_sparse(), {1.5}]}
    path = save(tmp_path, 1, items=items)
    files = [load_file(path / f"rank_{rank}.safetensors") for rank in range(2)]
    assert files[0].keys() & files[1].keys() == {"own/random"} and all(len(file) > 1 for file in files)
    tensors = files[0] | files[1]
    assert torch.equal(tensors["item/model/half"], weights["half"])
    assert json.loads((path / "manifest.json").read_text())["shards"]["item/model/wide"][0]["global_shape"] == [7]
    loaded = rankguard.load(path)
    torch.testing.assert_close(loaded["model"], weights, rtol=0, atol=0, check_stride=True)
    assert repr(loaded["history"]) == repr(items["history"])


def test_every_byte_is_checksummed(tmp_path):
    path = save(tmp_path, 1)
    for file in (file for file in path.rglob("*") if file.is_file()):
        whole = file.read_bytes()
        flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
        for damaged in (*flipped, whole[:-1], whole + b"\0", b""):
            file.write_bytes(damaged)
            with pytest.raises(rankguard.CheckpointError):
                read_checkpoint(path)
        file.write_bytes(whole)
    assert read_checkpoint(path).rank_file(0).header.step == 1


@pytest.mark.parametrize("link", [None, "step_00000001", "nowhere"])
def test_the_newest_is_found_whatever_the_link_says(tmp_path, link):
    for step in (1, 2, 10, 10):
        save(tmp_path, step)
    assert [path.name for path in Folder(tmp_path).checkpoints()] == [
        "step_00000010.1",
        "step_00000002",
        "step_00000001",
    ]
    assert (tmp_path / "latest").readlink() == Path("step_00000010.1")
    (tmp_path / "latest").unlink()
    if link:
        (tmp_path / "latest").symlink_to(link)
    assert rankguard.load(tmp_path)["w"][0] == 10


def test_damage_is_named_and_skipped_and_never_means_a_fresh_start(tmp_path):
    older = save(tmp_path, 1)
    newer = save(tmp_path, 2)
    (newer / "manifest.json").unlink()
    with pytest.warns(UserWarning, match="step_00000002: manifest.json cannot be read"):
        assert rankguard.load(tmp_path)["w"][0] == 1
    (older / "rank_1.safetensors").write_bytes(b"")
    with pytest.raises(rankguard.CheckpointError, match=r"only damaged checkpoints.*rank_1.safetensors has 0 bytes"):
        rankguard.load(tmp_path)
    for path in (older, newer):
        shutil.rmtree(path)
    with pytest.raises(rankguard.CheckpointError, match="`latest` shows that it did"):
        rankguard.load(tmp_path)


def test_a_newer_format_is_refused_and_not_skipped(tmp_path):
    save(tmp_path, 1)
    manifest = save(tmp_path, 2) / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 3'))
    with pytest.warns(UserWarning, match="does not match its checksum"):
        assert rankguard.load(tmp_path)["w"][0] == 1
    manifest.write_text('{"format_version": 99}')
    with pytest.raises(rankguard.CheckpointError, match="format version 99"):
        rankguard.load(tmp_path)


def test_retention_spares_what_was_just_written_and_what_is_not_ours(tmp_path):
    for name in ("step_1", "step_00000000"):
        (tmp_path / name).mkdir()
    for step in (50, 1, 2, 3):
        save(tmp_path, step, keep=2)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["latest", "step_00000000", "step_00000002", "step_00000003", "step_00000050", "step_1"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_writer_killed_before_any_call_leaves_a_whole_checkpoint(tmp_path):
    rank_files = rank_files_of({"w": torch.full([3], 2.0)}, step=2)
    found = []
    calls = {"open", "write", "flush", "fsync", "mkdir", "rename", "replace", "symlink", "unlink", "rmdir", "close"}
    for fatal in count():
        folder = Folder(tmp_path / str(fatal))
        save(folder.path, 1)
        if not (writer := os.fork()):
            made = count()

            def die_at_call(frame, event, function, made=made, fatal=fatal):
                if event == "c_call" and function.__name__ in calls and next(made) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)

            try:
                sys.setprofile(die_at_call)
                write_checkpoint(draft := folder.draft(2, "launch-2"), rank_files, 2)
                publish(folder, draft, 2, keep=1)
            finally:
                os._exit(0)
        killed = os.waitpid(writer, 0)[1]
        assert [read_checkpoint(path).rank_file(0).header.step for path in folder.checkpoints()] in ([1], [2, 1], [2])
        assert rankguard.load(folder.path / "latest")["w"][0] in (1, 2)
        found.append(int(rankguard.load(folder.path)["w"][0]))
        folder.sweep()
        assert not list(folder.path.glob(".*"))
        if not killed:
            break
    assert len(found) > 25 and found == sorted(found) and {*found[:-1]} == {1, 2}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, None])
def test_what_is_not_finite_is_found(dtype, value):
    tensor = torch.full([300_000], torch.finfo(dtype).min, dtype=torch.float64)
    tensor[-1] = value or 0
    items = {"best": torch.tensor(torch.inf), "history": [torch.tensor(torch.nan)], "model": {"w": tensor.to(dtype)}}
    found = [name for rank_file in rank_files_of(items) for name in not_finite(RankFile.parse(rank_file))]
    assert found == (["item/model/w"] if value else [])


def test_a_region_holds_what_was_written_last_whatever_its_size():
    os.ftruncate(fd := os.memfd_create("test"), 1 << 50)
    arena = Arena(lambda region: Location(fd, region << 40))
    held = 0
    for size in (10, 200_000, 5, 200_001, 900_000, 900_000, 0, 70_000):
        data = np.random.default_rng(size).integers(256, size=size + 1, dtype=np.uint8)
        arena.write(3, np.array_split(data, 3), held)
        assert (arena.view(3, len(data)) == data).all()
        held = max(held, len(data))
        if not size:
            arena.release(3, range(held))
            held = os.fstat(fd).st_blocks
            assert held == 0
    os.close(fd)


def test_format_version_1_opens():
    loaded = rankguard.load(FIXTURES / "checkpoint_v1")
    assert loaded["model"]["0.weight"].tolist() == [[-2.0, -2.0]] * 2
    assert (loaded["model"]["1.num_batches_tracked"], loaded["seen"]) == (3, 3)
    assert loaded["optimizer"]["param_groups"][0]["momentum"] == 0.5


def test_format_version_2_opens():
    loaded = rankguard.load(FIXTURES / "checkpoint_v2")
    assert (loaded["table"].tolist(), loaded["seen"]) == ([1.0] * 20_000, 3)
