"""Which checkpoint a launch starts from, and what a checkpoint must show before it displaces another."""

import os
import shutil

import numpy as np
import pytest

import rankguard
from rankguard.state.disk import checkpoint_files, manifest
from rankguard.state.disk.folder import Folder, enclosing_checkpoint
from rankguard.state.disk.lineage import Resumption
from rankguard.state.disk.manifest import FileChecksum, Lineage, Manifest, ShardTable, read_manifest
from rankguard.state.format.rank_file import ItemMetadata, RankFile, RankFileHeader
from rankguard.state.format.shards import Shard
from rankguard.state.format.tree import pack
from rankguard.worker.frameworks.loading import host_arrays


def rank_file_of(step, rank=0, ranks=1, shard=None):
    packed = pack({"w": np.full(4, step)}, host_arrays("numpy"))
    rank_file = RankFile.of_rank(
        rank, RankFileHeader(step + 1, step, 0, ranks, ItemMetadata([], framework="numpy")), {"x": packed}, {}
    )
    if shard:
        rank_file.header.shards["item/x/w"] = (*shard, [8])
    return np.concatenate(rank_file.pieces())


def save(path, step, launch="first", lineage=None, keep=9):
    folder = Folder(path)
    draft = folder.draft(step, origin := f"{launch}-{step}")
    checkpoint_files.write_rank_files(draft, {0: rank_file_of(step)})
    assert checkpoint_files.seal(draft, step, 1, origin, lineage or Lineage())
    final = folder.publish(draft, step)
    folder.move_link()
    folder.rotate(final, keep)
    return final


def launch(folder, name, source, steps, skip=()):
    """Does what an agent does, and returns the step that it started at."""
    resumption = Resumption(Folder(folder), source, skip)
    start = resumption.candidates()[0]
    resumption.start_at(start, written := read_manifest(start))
    if displaced := resumption.displaced(name):
        Folder(folder).set_aside(displaced, name)
    for step in steps:
        save(folder, step, name, resumption.lineage_at(step))
    return written.step


def steps_in(folder):
    return sorted(int(path.name[5:13]) for path in folder.glob("step_*"))


def test_other_skipped_steps_go_back_as_far_as_they_must(tmp_path):
    source = save(tmp_path, 10)
    save(tmp_path, 20)
    assert launch(tmp_path, "a", source, [12, 20, 30], skip=[range(14, 16)]) == 10
    assert launch(tmp_path, "b", source, [40], skip=[range(14, 16), range(35, 37)]) == 30
    assert read_manifest(tmp_path / "latest").lineage.skipped_steps == (range(14, 16), range(35, 37))
    assert launch(tmp_path, "c", source, [20], skip=[range(14, 19)]) == 12
    assert (steps_in(tmp_path), steps_in(tmp_path / "set_aside_c")) == ([10, 12, 20], [20, 30, 40])


def test_the_source_of_a_branch_that_was_left_outlasts_rotation(tmp_path):
    source = save(tmp_path, 10)
    save(tmp_path, 20)
    launch(tmp_path, "a", source, [25])
    assert launch(tmp_path, "b", tmp_path / "set_aside_a", [30]) == 20
    save(tmp_path, 40, "b", read_manifest(tmp_path / "latest").lineage, keep=1)
    assert (steps_in(tmp_path), steps_in(tmp_path / "set_aside_b")) == ([10, 40], [25])


def test_each_new_source_is_gone_back_to_once_and_outlasts_rotation(tmp_path):
    first = save(tmp_path, 10)
    save(tmp_path, 20)
    assert launch(tmp_path, "a", first, [15, 25]) == 10
    assert [launch(tmp_path, name, tmp_path / "step_00000015", [step]) for name, step in (("b", 18), ("c", 22))] == [
        15,
        18,
    ]
    assert launch(tmp_path, "d", None, [30]) == 22
    save(tmp_path, 40, "d", read_manifest(tmp_path / "latest").lineage, keep=1)
    assert steps_in(tmp_path) == [10, 15, 40]


def test_another_runs_checkpoints_are_all_set_aside(tmp_path):
    source = save(tmp_path / "other", 20, "other").rename(tmp_path / "best")
    for step in (10, 20, 30):
        save(tmp_path / "own", step)
    assert launch(tmp_path / "own", "a", source, []) == 20
    assert [path.name for path in (tmp_path / "own").iterdir()] == ["set_aside_a"]
    assert launch(tmp_path / "own", "b", source, [25]) == 20
    assert launch(tmp_path / "own", "c", source.rename(tmp_path / "moved"), []) == 25


def test_a_copied_link_stands_for_the_newest(tmp_path):
    save(tmp_path / "own", 10)
    copy = shutil.copytree(tmp_path / "own", tmp_path / "copy", symlinks=False)
    shutil.copytree(save(tmp_path / "own", 20), copy / "step_00000020")
    assert rankguard.load(copy / "latest")["x"]["w"][0] == 20
    alone = shutil.copytree(tmp_path / "own/latest", tmp_path / "alone/latest").parent
    assert [rankguard.load(path)["x"]["w"][0] for path in (alone, alone / "latest")] == [20, 20]
    save(alone, 30)
    assert steps_in(alone) == [20, 30] and (alone / "latest").is_symlink()


def test_a_folder_named_latest_that_is_no_checkpoint_is_kept(tmp_path):
    (tmp_path / "latest").mkdir()
    (tmp_path / "latest/notes.txt").write_text("mine")
    save(tmp_path, 1)
    assert (tmp_path / "latest").is_symlink() and [p.read_text() for p in tmp_path.glob("*/notes.txt")] == ["mine"]


def test_a_link_named_latest_to_a_jobs_folder_is_such_a_folder(tmp_path):
    save(tmp_path / "runs/monday", 1)
    (tmp_path / "runs/latest").symlink_to("monday")
    assert enclosing_checkpoint(tmp_path / "runs/latest") is None


def test_the_table_of_shards_has_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "_MAX_HEAD_BYTES", 1000)
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 64)
    written = Manifest(1, 1, {"rank_0.safetensors": FileChecksum(1, "0")}, ', "shards": {')
    table = ShardTable()
    for offset in range(1000):
        table.add("w", {"offset": [offset]})
    (tmp_path / "manifest.json").write_bytes(whole := manifest.manifest_bytes(written, table))
    assert read_manifest(tmp_path) == written
    (tmp_path / "manifest.json").write_bytes(whole.replace(b"999", b"998"))
    with pytest.raises(rankguard.CheckpointError, match="does not match its checksum"):
        read_manifest(tmp_path)


def test_what_cannot_be_read_back_is_not_published(tmp_path, monkeypatch):
    save(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "_MAX_HEAD_BYTES", 10)
        patch.setattr(manifest, "CHUNK_BYTES", 64)
        with pytest.raises(rankguard.CheckpointError, match="lists more files"):
            save(tmp_path, 2, keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda fd: os.ftruncate(fd, 5))
        with pytest.raises(rankguard.CheckpointError, match=r"rank_0\.safetensors has 5 bytes"):
            save(tmp_path, 3, keep=1)
    assert steps_in(tmp_path) == [1]


def test_a_shard_that_its_writer_left_out_is_missed(tmp_path):
    shards = [Shard((), (1,), [[[4, 8]]]), Shard((), (0,), [[[0, 4]]])]  # each rank takes the other's for its own
    checkpoint_files.write_rank_files(tmp_path, {rank: rank_file_of(1, rank, 2, shards[rank]) for rank in range(2)})
    with pytest.raises(rankguard.CheckpointError, match="was to write a shard of item/x/w"):
        checkpoint_files.seal(tmp_path, 1, 2, "launch-1", Lineage())
