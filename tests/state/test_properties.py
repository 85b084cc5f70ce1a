"""What must hold for any input to the mode grammar, the manifest reader and the frames."""

import contextlib
import json
import socket
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rankguard.common.modes import MODES, modes_from
from rankguard.errors import CheckpointError, UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import MAX_FRAME_BYTES, FrameBuffer, receive_frame, send_frame
from rankguard.state.disk.manifest import (
    MANIFEST,
    FileChecksum,
    Manifest,
    ShardTable,
    manifest_bytes,
    rank_file_name,
    read_manifest,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
blanks = st.sampled_from(["", " ", "\t "])


def modes_of(text):
    return modes_from({"RANKGUARD_MODES": text})


@seeded
@given(st.lists(st.sampled_from(MODES), unique=True, min_size=1), st.booleans(), st.data())
def test_modes_are_those_named_and_implied_however_they_are_spelt(named, braces, data):
    text = ",".join(f"{data.draw(blanks)}{mode}{data.draw(blanks)}:{data.draw(blanks)}1" for mode in named)
    implied = {"TTP"} if {"UCE", "ARF"} & set(named) else set()
    expected = {*named, *implied}
    if "ARF" in named:
        expected.add("RSC")
    assert set(modes_of(f" {{{text}}} " if braces else text).enabled) == expected


words = st.sampled_from([*MODES, "TRE_SNAPSHOT_STEPS", "ATO_THRESHOLD", "ATO_PATH", *"{}:,012 ", "10", "a.json", "\n"])


@seeded
@given(st.text() | st.lists(words).map("".join))
def test_any_text_is_refused_or_means_what_its_items_do(text):
    with contextlib.suppress(UsageError):
        modes = modes_of(text)
        again = ",".join(f"{key}:{value}" for key, value in modes.items.items())
        assert modes.enabled == (modes_of(f"{{{again}}}").enabled if text.strip() else MODES)


def read(data):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / MANIFEST).write_bytes(data)
        return read_manifest(Path(folder))


checksums = st.builds(FileChecksum, st.integers(0, 2**60), st.text("0123456789abcdef", min_size=32, max_size=32))
manifests = st.builds(
    lambda step, origin, rank_files: Manifest(
        step, len(rank_files), {rank_file_name(r): s for r, s in enumerate(rank_files)}, origin
    ),
    st.integers(0, 2**60),
    st.text(),
    st.lists(checksums, min_size=1, max_size=4),
)


def written(manifest):
    return manifest_bytes(manifest, ShardTable())


@seeded
@given(manifests, st.data())
def test_a_manifest_reads_back_and_any_damage_shows(manifest, data):
    whole = written(manifest)
    assert read(whole) == manifest
    at = data.draw(st.integers(0, len(whole) - 1))
    bit = data.draw(st.integers(0, 7))
    for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]):
        with pytest.raises(CheckpointError):
            read(damaged)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
keys = st.sampled_from(["bytes", "xxh3_128", "rank_0.safetensors", "../up", "/root", "nul\0"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=6)
ONE = Manifest(1, 1, {rank_file_name(0): FileChecksum(1, "0")}, "")


@seeded
@given(st.sampled_from(["format_version", "step", "world_size", "origin", "files"]), values)
@example("step", float("inf"))
@example("step", -1)
@example("files", {rank_file_name(0): {"bytes": "1", "xxh3_128": None}})
def test_a_manifest_with_a_right_checksum_is_still_checked(key, value):
    document = json.loads(written(ONE)) | {key: value}
    del document["checksum"]
    rest = json.dumps(document).encode()[1:]
    with contextlib.suppress(CheckpointError):
        manifest = read(b'{"checksum": "%s",%s' % (xxhash.xxh3_128_hexdigest(rest).encode(), rest))
        assert manifest.step >= 0
        assert rank_file_name(manifest.world_size - 1) in manifest.files
        assert all(
            type(checksum.bytes) is int and name == rank_file_name(0) for name, checksum in manifest.files.items()
        )


messages = st.lists(
    st.builds(pb.Fault, message=st.text(), step=st.integers(0, 2**62), sticky=st.booleans()), max_size=6
)


def on_the_wire(faults):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for fault in faults:
            send_frame(ours, fault)
        ours.close()
        return b"".join(iter(lambda: theirs.recv(1 << 16), b""))


@seeded
@given(messages, st.data())
def test_frames_come_out_whole_however_the_stream_is_cut(faults, data):
    stream = on_the_wire(faults)
    frames = FrameBuffer(pb.Fault)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(stream))))), len(stream)]
    assert [fault for start, stop in pairwise(cuts) for fault in frames.feed(stream[start:stop])] == faults


@seeded
@given(messages, st.data())
def test_a_stream_that_ends_anywhere_gives_its_whole_frames_and_then_its_end(faults, data):
    stream = on_the_wire(faults)
    received = []
    end = data.draw(st.integers(0, len(stream)))
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(EOFError):
        ours.sendall(stream[:end])
        ours.close()
        while True:
            received.append(receive_frame(theirs, pb.Fault)[0])
    assert received == [fault for count, fault in enumerate(faults, 1) if len(on_the_wire(faults[:count])) <= end]


@seeded
@given(st.integers(MAX_FRAME_BYTES + 1, 2**32 - 1))
def test_a_frame_over_the_limit_is_refused_by_its_header(length):
    with pytest.raises(ValueError, match="over the limit"):
        list(FrameBuffer(pb.Fault).feed(length.to_bytes(4, "little")))
