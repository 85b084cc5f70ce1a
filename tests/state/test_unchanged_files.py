"""Tensors that do not change are written once, and every checkpoint is right whatever happens to the earlier ones."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rankguard
from rankguard.state.disk import manifest
from rankguard.state.disk.checkpoint_files import clear_receipts, seal, write_rank_files
from rankguard.state.disk.folder import Folder
from rankguard.state.disk.manifest import Lineage
from rankguard.state.disk.unchanged import UnchangedFiles
from rankguard.state.format.rank_file import ItemMetadata, RankFile, RankFileHeader
from rankguard.state.format.tree import pack
from rankguard.worker.frameworks.torch.state.tensors import host_tensors

LAYER = 200_000  # bytes
OVERHEAD = 30_000


class Saver:
    """A host with two ranks, whose model has eight layers that stay and an adapter that changes."""

    def __init__(self, path):
        self.folder = Folder(path)
        self.model = {f"layer{index}": torch.randn(LAYER // 4) for index in range(8)}
        self.model |= {"odd": torch.arange(3, dtype=torch.uint8), "none": torch.empty(0), "adapter": torch.zeros(9)}
        self.table = os.urandom(LAYER)
        self.step = 0
        self.warnings = []
        self.unchanged = UnchangedFiles()
        self.unchanged.observe(0, {rank: RankFile.parse(data) for rank, data in self.rank_files().items()}, {})

    def rank_files(self):
        def rank_file(rank):
            header = RankFileHeader(self.step, self.step, 0, 2, ItemMetadata(["model"]))
            own = {"random": b"%d" % self.step, "table": self.table}
            file = RankFile.of_rank(rank, header, {"model": pack(self.model, host_tensors())}, own)
            return np.concatenate(file.pieces())

        return {rank: rank_file(rank) for rank in range(2)}

    def advance(self):
        self.step += 1
        self.model["adapter"] += 1
        return self.folder.draft(self.step, "launch-1")

    def place(self, draft, rank_files):
        outcome = self.unchanged.place(draft, self.step, rank_files, self.folder.checkpoints)
        self.warnings += outcome.warnings
        return outcome.links

    def save(self, keep=3):
        """Asserts that it reads back, and returns the bytes that are new on the disk."""
        draft = self.advance()
        write_rank_files(draft, self.rank_files(), lambda rank_files: self.place(draft, rank_files))
        return self.finish(draft, keep)

    def finish(self, draft, keep=3):
        assert seal(draft, self.step, 2, "launch-1", Lineage())
        self.newest = self.folder.publish(draft, self.step)
        clear_receipts(self.newest)
        files = [path.stat() for path in self.newest.iterdir() if path.is_file()]
        self.folder.rotate(self.newest, keep)
        torch.testing.assert_close(rankguard.load(self.newest)["model"], self.model, rtol=0, atol=0)
        assert not list(self.folder.path.glob(".*"))
        return sum(file.st_size for file in files if file.st_nlink == 1)

    def shared_files(self):
        return sorted(self.newest.glob("unchanged_*"))


@pytest.fixture
def saver(tmp_path):
    saver = Saver(tmp_path / "saved")
    assert saver.save() > 10 * LAYER
    return saver


def test_later_saves_write_what_changed_and_outlive_the_first(saver, tmp_path):
    assert max(saver.save(keep=1) for _ in range(3)) < OVERHEAD
    assert saver.folder.checkpoints() == [saver.newest]
    copy = shutil.copytree(saver.newest, tmp_path / "alone")
    shutil.rmtree(saver.folder.path)
    torch.testing.assert_close(rankguard.load(copy)["model"], saver.model, rtol=0, atol=0)
    assert saver.warnings == []


def test_the_manifest_says_which_safetensors_file_has_each_tensor(saver):
    saver.model["layer3"][5] += 1
    saver.save()
    document = json.loads((saver.newest / "manifest.json").read_text())
    assert document["format_version"] == 2
    assert {*document["files"], "manifest.json", "user"} == {path.name for path in saver.newest.iterdir()}
    for key, tensor in saver.model.items():
        (piece,) = document["shards"][f"item/model/{key}"]
        assert torch.equal(load_file(saver.newest / piece["file"])[f"item/model/{key}"], tensor)


def test_a_state_that_changes_nearly_everywhere_shares_no_file(tmp_path):
    saver = Saver(tmp_path)
    saver.model |= {f"large{index}": torch.zeros(6 * LAYER) for index in range(4)}
    for _ in range(3):
        for index in range(4):
            saver.model[f"large{index}"] += 1
        saver.save()
        assert not saver.shared_files()
        assert json.loads((saver.newest / "manifest.json").read_text())["format_version"] == 1


def test_a_change_of_one_bit_costs_its_tensor_and_spares_the_older_checkpoint(saver):
    first = saver.newest
    before = saver.model["layer3"].clone()
    saver.model["layer3"].view(torch.int32)[1234] ^= 1
    assert LAYER < saver.save() < LAYER + OVERHEAD
    assert torch.equal(rankguard.load(first)["model"]["layer3"], before)
    saver.save()
    assert saver.save() < OVERHEAD


def test_a_file_that_is_mostly_out_of_date_is_dropped(saver):
    first = {path.name for path in saver.shared_files()}
    for _ in range(2):
        for index in range(8):
            saver.model[f"layer{index}"] += 1
        written = saver.save()
    assert 8 * LAYER < written < 8 * LAYER + OVERHEAD
    assert not first & {path.name for path in saver.shared_files()}


def flip(path):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1000, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("harm", "is_told"),
    [(flip, True), (lambda path: os.truncate(path, 10), True), (os.unlink, False)],
    ids=["flipped", "cut", "deleted"],
)
def test_a_harmed_file_is_written_again(saver, harm, is_told):
    first = saver.newest
    victim = saver.shared_files()[0]
    harm(victim)
    assert 4 * LAYER < saver.save() < 6 * LAYER
    assert [str(victim) in warning for warning in saver.warnings] == [True] * is_told
    with pytest.raises(rankguard.CheckpointError, match=victim.name):
        rankguard.load(first)
    assert saver.save() < OVERHEAD


def test_a_deleted_folder_costs_one_whole_save(saver):
    shutil.rmtree(saver.folder.path)
    assert saver.save() > 10 * LAYER
    assert saver.save() < OVERHEAD


def test_a_file_system_without_hard_links_gets_whole_checkpoints(saver, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    assert min(saver.save() for _ in range(2)) > 10 * LAYER
    (warning,) = set(saver.warnings)
    assert "hard link" in warning


def test_two_hosts_that_write_the_same_ranks_agree_on_the_bytes(saver):
    """The buddy knows of nothing unchanged. It comes first, and its receipts are the last to arrive."""
    draft = saver.advance()
    receipts = {}

    def buddy_comes_between(rank_files):
        write_rank_files(draft, saver.rank_files())
        receipts.update({path: path.read_bytes() for path in draft.glob(".receipts/*")})
        return saver.place(draft, rank_files)

    write_rank_files(draft, saver.rank_files(), buddy_comes_between)
    assert len(receipts) == 2
    for path, data in receipts.items():
        path.write_bytes(data)
    saver.finish(draft)
    assert not saver.shared_files()


def test_damage_to_any_table_is_named(saver):
    for file in saver.newest.glob("*.safetensors"):
        whole = file.read_bytes()
        for at in [*range(9), *range(9, int.from_bytes(whole[:8], "little"), 23), len(whole) - 1]:
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(rankguard.CheckpointError, match=f"{file.name} does not match its checksum"):
                rankguard.load(saver.newest)
        file.write_bytes(whole)


def test_tensors_that_span_several_reads_are_put_together(saver, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 4099)
    assert saver.save() < OVERHEAD
