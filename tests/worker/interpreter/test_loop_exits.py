"""A second run leaves a finished outer loop out, and goes on where the first left it. No job takes part."""

import contextlib
import itertools
import sys
import warnings

import pytest
from tqdm import tqdm

from rankguard.worker.interpreter.frames import read_variables, script_frames, write_variables
from rankguard.worker.interpreter.outer_loops.skipping import Skipper
from rankguard.worker.interpreter.outer_loops.tracking import OuterLoops
from rankguard.worker.interpreter.references import replace_in
from rankguard.worker.interpreter.script_code import ScriptCode
from rankguard.worker.local_state.reach import held_by


class Job:
    """Notes the last exit that the script takes. Given an earlier job, it goes straight to that one's."""

    def __init__(self, script, earlier=None):
        code = ScriptCode(script)
        self.outer = OuterLoops(
            lambda: [f for f in script_frames(code, script.__code__) if f.f_code is script.__code__]
        )
        self.seen = []
        self.exit = None
        if earlier:
            place, number, values = earlier.exit
            frames = self.outer.script_frames
            Skipper(self.outer).skip_past(place, number, lambda: None, lambda: write_variables(frames()[-1], values))
        try:
            self.result = script(self)
        finally:
            self.outer.close()

    def train(self, value):
        self.outer.locate(len(self.seen), lambda: None)
        self.seen.append(value)
        self.outer.need_tracing = True
        self.outer.follow(lambda: None, lambda _: None, self.note_exit)

    def note_exit(self, left):
        names = sorted(left.live & left.assigned)
        self.exit = (
            left.place,
            left.number,
            dict(zip(names, read_variables(left.top.outer.frame, names), strict=True)),
        )
        return True


def to_its_end(job):
    for epoch in range(3):
        job.train(epoch)
        score = epoch * 2
    return epoch, score


def last_in_the_function(job):
    for epoch in tqdm(range(9), disable=True):
        job.train(epoch)
        if epoch == 2:
            break


def endless(job):
    for epoch in itertools.count():
        job.train(epoch)
        if epoch == 2: break  # noqa: E701  # fmt: skip
    return epoch


def with_work_before_the_break(job):
    with contextlib.nullcontext():
        for epoch in range(9):
            job.train(epoch)
            if epoch == 2:
                job.seen.append("stopping")
                break
    return epoch


def with_else(job):
    for epoch in range(9):
        job.train(epoch)
        if epoch == 2:
            job.seen.append("stopping")
            break
    else:
        return "never stopped"
    return epoch


def through_else(job):
    for epoch in range(3):
        job.train(epoch)
        if epoch == 5:
            break
    else:
        return "never stopped"
    return epoch


def with_return(job):
    for epoch in range(9):
        job.train(epoch)
        if epoch == 7:
            return "other"
        if epoch == 2:
            return str(
                epoch,
            )
    return "never stopped"


def nested(job):
    for stage in "ab":
        for epoch in range(2):
            job.train((stage, epoch))
    return stage, epoch


def while_with_a_test(job):
    epoch = 0
    while epoch < 3:
        epoch += 1
        job.train(epoch)


def while_with_a_call(job):
    while len(job.seen) < 3:
        job.train(None)
        seen = len(job.seen)
    return seen


def while_true(job):
    epoch = 0
    while True:
        job.train(epoch)
        epoch += 1
        if epoch == 1:
            continue
        if epoch == 3: break  # noqa: E701  # fmt: skip
    return epoch + 1


def while_true_in_a_with(job):
    with contextlib.nullcontext():
        while True:
            job.train(None)
            if len(job.seen) == 3:
                break


SCRIPTS = [
    to_its_end,
    last_in_the_function,
    endless,
    with_work_before_the_break,
    with_else,
    through_else,
    with_return,
    nested,
    while_with_a_test,
    while_with_a_call,
    while_true,
    while_true_in_a_with,
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_second_run_goes_on_after_the_loop(script):
    first = Job(script)
    assert len(first.seen) >= 3
    with warnings.catch_warnings(action="error"):
        second = Job(script, first)
    assert (second.seen, second.result) == ([], first.result)


class Skipping(Job):
    """Leaves out the rest of each iteration."""

    def train(self, value):
        self.outer.locate(len(self.seen), lambda: None)
        self.seen.append(value)
        Skipper(self.outer).skip_rest(0, lambda: None)


def over_a_generator(job):
    for index, letter in enumerate(letter for letter in "abc"):
        with contextlib.ExitStack() as block:
            block.callback(lambda index=index: job.seen.append((index, job.seen.pop())))
            job.train(letter)
        job.seen.append("rest")


def while_with_a_rest(job):
    epoch = 0
    while epoch < 3:
        epoch += 1
        job.train((epoch - 1, "abc"[epoch - 1]))
        job.seen.append("rest")


@pytest.mark.parametrize("script", [over_a_generator, while_with_a_rest])
def test_the_rest_of_an_iteration_is_left_out(script):
    assert Skipping(script).seen == [(0, "a"), (1, "b"), (2, "c")]


def test_an_iterator_takes_the_place_of_another_inside_a_third():
    def passing_on(items):
        yield from items

    old = iter("old")
    new = itertools.repeat("new")
    holders = [zip(old, strict=False), enumerate(old), itertools.islice(old, 1), map(str, old), passing_on(old)]
    before = sys.getrefcount(old) - len(holders)
    for holder in holders:
        for held in list(held_by(holder)):
            replace_in(held, old, new)
    held = None
    assert [next(holder) for holder in holders] == [("new",), (0, "new"), "new", "new", "new"]
    holders.clear()
    del holder
    assert sys.getrefcount(old) == before


def test_the_iterator_that_is_replaced_is_released_once():
    epochs = itertools.count()

    def script(job):
        for epoch in epochs:
            job.train(epoch)
            if epoch:
                break

    first = Job(script)
    before = sys.getrefcount(epochs)
    Job(script, first)
    assert (sys.getrefcount(epochs), next(epochs)) == (before, 2)
