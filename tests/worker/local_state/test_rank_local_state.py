import os
import random

import numpy as np
import pytest

from rankguard.state.format.local_state import apply_effect, effect_between, effect_digest
from rankguard.state.memory import local_buffers as slots_module
from rankguard.state.memory.files import new_local_buffer_files
from rankguard.state.memory.local_buffers import LocalBuffers, Moment
from rankguard.worker.local_state.rng import global_generators


@pytest.fixture
def memory():
    fds = new_local_buffer_files()
    yield fds
    for fd in fds:
        os.close(fd)


def leaves_at(commit_index, moment):
    return {"state": f"{commit_index} {moment}".encode() * (50 + commit_index), "empty": b""}


@pytest.mark.parametrize("share", [0.0, 0.05, 0.5, 0.99])
def test_a_kill_in_any_write_spoils_no_commit_that_may_be_needed(memory, monkeypatch, share):
    write_at, whole = slots_module.write_at, {}
    for commit_index in range(1, 9):
        for moment in Moment:
            with monkeypatch.context() as patch:
                patch.setattr(
                    slots_module, "write_at", lambda fd, data, at: write_at(fd, data[: int(share * len(data))], at)
                )
                LocalBuffers(memory).write(commit_index, moment, {"state": os.urandom(900)})
            successor = LocalBuffers(memory)
            for recent in sorted(whole)[-3:]:
                assert successor.read(recent) == (whole[recent], leaves_at(recent, whole[recent]))
            successor.write(commit_index, moment, leaves_at(commit_index, moment))
            whole[commit_index] = moment


def test_a_step_that_is_redone_replaces_its_first_try(memory):
    local_buffers = LocalBuffers(memory)
    for commit_index, moment in [
        (1, Moment.TOP),
        (2, Moment.VOTE),
        (2, Moment.COMMIT),
        (1, Moment.TOP),
        (2, Moment.VOTE),
    ]:
        local_buffers.write(commit_index, moment, leaves_at(commit_index, moment))
    assert LocalBuffers(memory).scan() == {1: Moment.TOP, 2: Moment.VOTE}


def test_milestones_outlast_the_commits(memory):
    local_buffers = LocalBuffers(memory)
    local_buffers.write_milestone(3, {"a": b"b"})
    local_buffers.write(1, Moment.TOP, {})
    local_buffers.forget_commits()
    assert (local_buffers.scan(), local_buffers.read_milestone(3), local_buffers.read_milestone(2)) == (
        {},
        {"a": b"b"},
        None,
    )


def test_an_effect_that_copies_a_ranks_own_leaf_carries_over():
    def update(leaves):
        return {"count": b"2", "mean": leaves["mean"], "average": leaves["mean"]}

    donor, other = ({"count": b"1", "mean": mean, "average": b"old", "gradient": mean * 2} for mean in (b"a", b"b"))
    effect = effect_between(donor, update(donor))
    assert apply_effect(other, effect) == update(other)
    assert effect_digest(effect) == effect_digest(effect_between(other, update(other)))
    assert effect_digest(effect) != effect_digest(effect_between(other, update(other) | {"count": b"3"}))


@pytest.mark.parametrize("draw", [random.random, random.gauss, np.random.rand, np.random.randn])
def test_the_quick_look_at_the_global_generators_misses_no_draw(draw):
    """A Gaussian comes in pairs, and the second leaves the twister as it was."""
    generators = global_generators({})
    states, draws = [], []
    for _ in range(1300):
        states.append(generators.states())
        draws.append(draw())
    for state, expected in zip(states, draws, strict=True):
        generators.load(state)
        assert generators.states() == state
        assert draw() == expected
