"""The files behind snapshots and rank-local state, under a limit on a file's size."""

import asyncio
import contextlib
import os
import resource
import socket
import threading

import numpy as np
import pytest

from rankguard.errors import UsageError
from rankguard.launcher.snapshots.regions import Regions
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.files import ArenaFiles, ArenaLink, FileLimitError, new_local_buffer_files
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint

LIMIT = 1_000_000


@contextlib.contextmanager
def limited():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_each_rank_file_may_be_as_large_as_the_limit():
    rank_files = [os.urandom(size) for size in (10, LIMIT, 5000, LIMIT - 1, 70_000, 70_000, LIMIT)]
    with limited():
        regions = Regions(ArenaFiles())
        taken = [regions.take(0, len(rank_file)) for rank_file in rank_files]
        for region, rank_file in zip(taken, rank_files, strict=True):
            region.write(0, rank_file)
        with pytest.raises(FileLimitError, match=r"a file of 1,000,001 bytes.* is 1,000,000.*ulimit -f"):
            regions.take(0, LIMIT + 1)
    assert [region.view().tobytes() for region in taken] == rank_files


def test_a_region_that_the_state_has_outgrown_gives_its_memory_back():
    regions = Regions(files := ArenaFiles())
    regions.take(0, 8192).write(0, bytes(8192))
    large = regions.take(0, 1 << 20)
    large.write(0, bytes(1 << 20))
    regions.trim()
    assert os.fstat(files.locate(large.number).fd).st_blocks * 512 == 1 << 20


def test_memory_that_waits_for_reuse_counts_as_one_of_a_ranks_two_snapshots():
    size = 4 << 20
    regions = Regions(files := ArenaFiles())

    def filled(snapshot, size=size):
        region = regions.take(0, size, snapshot)
        region.write(0, bytes(size))
        return region

    kept = [filled(1), filled(1), filled(2)]  # the first is a checkpoint of twice as many ranks
    del kept[:2]
    kept.append(filled(3, size // 2))
    asyncio.run(regions.prepare({0: size}))
    assert kept[1].held and os.fstat(files.locate(0).fd).st_blocks * 512 == size + size // 2


def test_a_worker_gets_its_region_after_a_question_that_was_cut_short():
    with limited():
        regions = Regions(files := ArenaFiles())
        first = regions.take(0, LIMIT)
        second = regions.take(0, LIMIT)
    agents_end, workers_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with agents_end, workers_end:
        workers_end.send(first.number.to_bytes(8, "little"))
        files.answer(agents_end)
        agent = threading.Thread(target=files.answer, args=[agents_end])
        agent.start()
        Arena(ArenaLink(workers_end.fileno()).locate).write(second.number, [np.full(LIMIT, 7, np.uint8)])
        agent.join()
    assert (first.view().max(), second.view().min()) == (0, 7)


def test_rank_local_state_may_nearly_fill_the_limit_and_passes_to_another_host():
    local_buffers = LocalBuffers(new_local_buffer_files())
    other = LocalBuffers(new_local_buffer_files())
    states = {commit_index: {"state": os.urandom(LIMIT - 100)} for commit_index in range(1, 5)}
    with limited():
        for commit_index, local_state in states.items():
            local_buffers.write(commit_index, StepPoint.STEP_START, local_state)
        for index in [*range(500), 7]:
            local_buffers.write_setup_rng(index, {"generator": os.urandom(1000)})
        other.take_over(local_buffers.export())
        with pytest.raises(UsageError, match="ulimit -f"):
            local_buffers.write(5, StepPoint.STEP_START, {"state": bytes(LIMIT)})
    assert {commit_index: other.read(commit_index)[1] for commit_index in other.scan()} == states
    assert (
        other.setup_rng_states(498) == local_buffers.setup_rng_states(498) and len(other.setup_rng_states(498)) == 500
    )


def test_a_torn_record_of_the_setup_rng_is_replaced_by_the_next():
    LocalBuffers(fds := new_local_buffer_files()).write_setup_rng(0, {"a": b"first"})
    LocalBuffers(fds).write_setup_rng(0, {"a": b"\xff" * 900})
    os.ftruncate(fds[-1], os.fstat(fds[-1]).st_size - 1)
    LocalBuffers(fds).write_setup_rng(1, {"a": b"next"})
    assert LocalBuffers(fds).setup_rng_states(0) == {"milestone/0/a": b"first", "milestone/1/a": b"next"}
