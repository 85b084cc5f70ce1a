"""Rank-local state: its buffers in the agent's memory, an update's effect on it, and the generators."""

import os
import random

import numpy as np
import pytest

from rankguard.state.format.local_state import FOUND, apply_effect, effect_between, effect_digest, for_another_size
from rankguard.state.memory import local_buffers as local_buffers_module
from rankguard.state.memory.files import new_local_buffer_files
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint
from rankguard.worker.local_state.rng import global_generators


@pytest.fixture
def memory():
    fds = new_local_buffer_files()
    yield fds
    for fd in fds:
        os.close(fd)


def local_state_at(commit_index, point):
    return {"state": f"{commit_index} {point}".encode() * (50 + commit_index), "empty": b""}


@pytest.mark.parametrize("share", [0.0, 0.05, 0.5, 0.99])
def test_a_kill_in_any_write_spoils_no_commit_that_may_be_needed(memory, monkeypatch, share):
    write_at = local_buffers_module.write_at
    whole = {}
    for commit_index in range(1, 9):
        for point in StepPoint:
            with monkeypatch.context() as patch:
                patch.setattr(
                    local_buffers_module,
                    "write_at",
                    lambda fd, data, at: write_at(fd, data[: int(share * len(data))], at),
                )
                LocalBuffers(memory).write(commit_index, point, {"state": os.urandom(900)})
            replacement = LocalBuffers(memory)
            for recent in sorted(whole)[-3:]:
                assert replacement.read(recent) == (whole[recent], local_state_at(recent, whole[recent]))
            replacement.write(commit_index, point, local_state_at(commit_index, point))
            whole[commit_index] = point


def test_a_step_that_is_redone_replaces_its_first_try(memory):
    local_buffers = LocalBuffers(memory)
    for commit_index, point in [
        (1, StepPoint.STEP_START),
        (2, StepPoint.BEFORE_UPDATE),
        (2, StepPoint.AFTER_UPDATE),
        (1, StepPoint.STEP_START),
        (2, StepPoint.BEFORE_UPDATE),
    ]:
        local_buffers.write(commit_index, point, local_state_at(commit_index, point))
    assert LocalBuffers(memory).scan() == {1: StepPoint.STEP_START, 2: StepPoint.BEFORE_UPDATE}


def test_the_setup_rng_outlasts_the_commits(memory):
    local_buffers = LocalBuffers(memory)
    local_buffers.write_setup_rng(3, {"a": b"b"})
    local_buffers.write(1, StepPoint.STEP_START, {})
    local_buffers.forget_commits()
    assert (local_buffers.scan(), local_buffers.read_setup_rng(3), local_buffers.read_setup_rng(2)) == (
        {},
        {"a": b"b"},
        None,
    )


def test_an_effect_that_copies_a_ranks_own_entry_carries_over():
    def update(local_state):
        return {"count": b"2", "mean": local_state["mean"], "average": local_state["mean"]}

    donor, other = ({"count": b"1", "mean": mean, "average": b"old", "gradient": mean * 2} for mean in (b"a", b"b"))
    effect = effect_between(donor, update(donor))
    assert apply_effect(other, effect) == update(other)
    assert effect_digest(effect) == effect_digest(effect_between(other, update(other)))
    assert effect_digest(effect) != effect_digest(effect_between(other, update(other) | {"count": b"3"}))


def test_a_found_variable_that_is_equal_by_chance_is_no_source_of_a_copy():
    before = {f"{FOUND}updates": b"4", f"{FOUND}own": b"5"}
    assert effect_between(before, before | {f"{FOUND}updates": b"5"}) == {f"{FOUND}updates": b"5"}


def test_found_state_and_histories_carry_over_to_another_size():
    carried = {f"{FOUND}tokens": b"1", "history/0": b"2"}
    assert for_another_size(carried | {"random/python": b"3"}) == carried | {"resized": b""}


@pytest.mark.parametrize("draw", [random.random, random.gauss, np.random.rand, np.random.randn])
def test_the_quick_look_at_the_global_generators_misses_no_draw(draw):
    """A Gaussian comes in pairs, and the second leaves the twister as it was."""
    generators = global_generators({})
    states = []
    draws = []
    for _ in range(1300):
        states.append(generators.states())
        draws.append(draw())
    for state, expected in zip(states, draws, strict=True):
        generators.load(state)
        assert generators.states() == state
        assert draw() == expected
