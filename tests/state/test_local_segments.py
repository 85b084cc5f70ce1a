"""Large and unchanging rank-local state: it is written, held and replicated once, and a kill spoils none of it."""

import contextlib
import os
import random
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankguard.state.format.local_state import PARTS
from rankguard.state.memory import local_buffers, local_records, local_segments
from rankguard.state.memory.copies import ready_report
from rankguard.state.memory.files import new_local_buffer_files, write_at
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint
from rankguard.state.memory.local_replica import LocalReplica


class Killed(Exception):
    pass


@contextlib.contextmanager
def memory():
    fds = new_local_buffer_files()
    try:
        yield fds
    finally:
        for fd in fds:
            os.close(fd)


@contextlib.contextmanager
def writes(killed_after=None):
    """Lists the sizes that are written. The write that passes `killed_after` bytes is torn there."""
    sizes = []

    def write(fd, data, offset):
        if killed_after is not None and sum(sizes) + len(data) > killed_after:
            write_at(fd, data[: killed_after - sum(sizes)], offset)
            raise Killed
        sizes.append(len(data))
        write_at(fd, data, offset)

    with mock.patch.object(local_buffers, "write_at", write), mock.patch.object(local_segments, "write_at", write):
        yield sizes


def run_steps(buffers, steps, state_at):
    for step in steps:
        state = state_at(step)
        for point in StepPoint:
            buffers.write(step, point, state | {"cursor": b"%d %d" % (step, point)})


def bytes_held(fds):
    return sum(os.fstat(fd).st_size for fd in fds)


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def read_all(buffers):
    return {commit_index: buffers.read(commit_index) for commit_index in buffers.scan()}


EDITS = st.dictionaries(st.sampled_from("abcdef"), st.sampled_from([None, 0, 9, 150, 150, 500, 3000]), max_size=3)
WRITES = st.tuples(EDITS, st.booleans(), st.none() | st.integers(0, 4000), st.booleans())


@settings(max_examples=150, deadline=None)
@given(st.lists(WRITES, min_size=8, max_size=30), st.integers(0, 1000))
def test_no_kill_spoils_the_last_three_commits_here_or_at_the_buddy(history, seed):
    rng = random.Random(seed)
    limits = {"_SMALL_BYTES": 300, "_LARGE_BYTES": 900, "_SEGMENT_BYTES": 1200, "_WRITES_BETWEEN_REVIEWS": 3}
    with (
        memory() as fds,
        memory() as other_fds,
        mock.patch.multiple(local_segments, **limits),
        mock.patch.object(local_records, "_PIECE_BYTES", 400),
    ):
        buffers = LocalBuffers(fds)
        replica = LocalReplica()
        held = b""
        state = {}
        whole = {}
        commit_index = 0
        for edits, commits, killed_after, replicates in history:
            # Few values, so that an entry often goes back to bytes that an old segment has.
            state = state | {name: size and bytes([rng.randrange(3)]) * size for name, size in edits.items()}
            state = {name: data or b"" for name, data in state.items() if data is not None}
            commit_index += commits
            point = rng.choice(list(StepPoint))
            try:
                with writes(killed_after):
                    buffers.write(commit_index, point, state)
                whole[commit_index] = (point, state)
            except Killed:
                buffers = LocalBuffers(fds)
                # The rest of a torn record may be there already, from an earlier one.
                if read_all(buffers).get(commit_index) == (point, state):
                    whole[commit_index] = (point, state)
            found = read_all(LocalBuffers(fds))
            assert all(found[recent] == whole[recent] for recent in sorted(whole)[-3:])
            if replicates:
                held = replica.update(LocalBuffers(fds).export(held))
                LocalBuffers(other_fds).take_over(replica.export())
                assert found.items() <= read_all(LocalBuffers(other_fds)).items() <= whole.items()


@pytest.mark.parametrize(("count", "size"), [(1000, 20_000), (1, 20_000_000), (20_000, 1000)])
def test_unchanged_entries_are_written_and_held_once_even_across_a_recovery(count, size):
    stable = {f"found/teacher#{index}": os.urandom(size) for index in range(count)}
    with memory() as fds:
        buffers = LocalBuffers(fds)
        run_steps(buffers, range(30), lambda _: stable)
        with writes() as sizes:
            run_steps(buffers, range(30, 60), lambda _: stable)
        assert max(sizes) < 40_000
        replacement = LocalBuffers(fds)
        _, restored = replacement.read(59)
        assert restored == stable | {"cursor": b"59 2"}
        run_steps(replacement, range(60, 70), lambda _: restored)
        assert bytes_held(fds) < 1.1 * count * size


def test_a_recovery_reads_a_large_entry_not_at_all_in_a_survivor_and_twice_in_a_replacement():
    stable = {"table": os.urandom(5_000_000), PARTS: b"[3]"}

    def recover(buffers):
        assert ready_report([], buffers).needs[2].parts == [3]
        restored = [buffers.read(2)[1] for _ in range(2)]
        assert restored == [stable | {"cursor": b"2 2"}] * 2
        run_steps(buffers, range(3, 5), lambda _: restored[0])

    for is_survivor, most in ((True, 100_000), (False, 10_100_000)):
        with memory() as fds:
            run_steps(buffers := LocalBuffers(fds), range(3), lambda _: stable)
            before = bytes_read()
            with writes() as sizes:
                recover(buffers if is_survivor else LocalBuffers(fds))
            assert bytes_read() - before < most
            assert sum(sizes) < 10_000


def test_a_scan_finds_what_another_process_has_written_or_spoilt_since_the_last():
    with memory() as fds:
        writer = LocalBuffers(fds)
        for commit_index in range(4):
            writer.write(commit_index, StepPoint.STEP_START, {"queue": os.urandom(600_000)})
        early = LocalBuffers(fds)
        with pytest.raises(Killed), writes(killed_after=300_000):
            writer.write(4, StepPoint.STEP_START, {"queue": os.urandom(600_000)})
        assert list(early.scan()) == [1, 2, 3]
        LocalBuffers(fds).write(4, StepPoint.STEP_START, last := {"queue": os.urandom(600_000)})
        assert read_all(early)[4] == (StepPoint.STEP_START, last)


def test_a_list_that_grows_costs_what_was_added():
    chunks = [os.urandom(9000) for _ in range(300)]
    with memory() as fds:
        buffers = LocalBuffers(fds)
        with writes() as sizes:
            run_steps(buffers, range(300), lambda step: {f"losses#{n}": chunks[n] for n in range(step)})
        assert sum(sizes) / 900 < 50_000
        assert bytes_held(fds) < 1.1 * 300 * 9000


def test_a_large_entry_that_changes_each_step_is_written_once_a_step_and_its_room_is_used_again():
    with memory() as fds:
        with writes() as sizes:
            run_steps(LocalBuffers(fds), range(50), lambda step: {"batch": os.urandom(500_000 + step)})
        assert sum(sizes) < 51 * 500_000
        assert bytes_held(fds) < 10 * 500_000


def test_the_buddy_is_sent_a_segment_once_and_again_if_it_has_lost_it():
    stable = {"best": os.urandom(1_000_000)}
    with memory() as fds, memory() as other_fds:
        buffers = LocalBuffers(fds)
        run_steps(buffers, range(5), lambda _: stable)
        held = LocalReplica().update(buffers.export())
        assert len(buffers.export(held)) < 2000
        replica = LocalReplica()
        other = LocalBuffers(other_fds)
        for expected in ({}, read_all(buffers)):
            held = replica.update(buffers.export(held))
            other.take_over(replica.export())
            assert read_all(other) == expected
