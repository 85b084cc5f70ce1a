"""Following a script's outer loops, and skipping their iterations in a second run. No job takes part."""

import copy
import itertools
import sys
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from rankguard.errors import UsageError
from rankguard.worker.interpreter.frames import script_frames
from rankguard.worker.interpreter.outer_loops.skipping import Skipper
from rankguard.worker.interpreter.outer_loops.tracking import OuterLoops
from rankguard.worker.interpreter.script_code import ScriptCode


class Job:
    """Notes the place of each of its loops. With `resume_at`, it goes straight to that place."""

    def __init__(self, script, resume_at=None, counters=None):
        code = ScriptCode(script)
        self.outer = OuterLoops(lambda: [f for f in script_frames(code, script.__code__) if f.f_code in SCRIPT_CODE])
        self.places = []
        self.seen = []
        self.traced = []
        self.counters = []
        self.resume_at = resume_at
        self.counters_to_set = counters
        try:
            self.skip(1)
            script(self)
        finally:
            self.outer.close()

    def skip(self, depth):
        """As the history does, it has a stop at each enclosing iteration that is not the first."""
        place = self.resume_at or []
        depths = [depth for depth in range(depth, len(place) + 1) if place[depth - 1].turn]
        if depths:
            Skipper(self.outer).skip_to(place[: depths[0]], lambda: None, lambda: self.arrive(depths[0]))

    def arrive(self, depth):
        self.outer.set_counters(self.counters_to_set or {})
        self.skip(depth + 1)

    def steps(self, value):
        if self.resume_at:
            self.outer.return_to(self.resume_at, 0, finished=lambda _: False)
            self.resume_at = None
        else:
            self.outer.locate(len(self.places) + 100, lambda: None)
        self.seen.append(value)
        self.places.append(copy.deepcopy(self.outer.place))
        self.traced.append(self.outer.need_tracing)
        self.outer.follow(lambda: self.counters.append(self.outer.counters()), lambda _: None, lambda _: False)
        yield


def plain(job):
    for epoch in range(4):
        for _ in job.steps(epoch):
            pass


def on_one_line(job):
    for epoch in range(4): list(job.steps(epoch))  # noqa: E701  # fmt: skip


def with_a_bar(job):
    for _, (name, rate) in enumerate(tqdm([("a", 0.1), ("a", 0.1), ("b", 0.2)], disable=True)):
        for _ in job.steps((name, rate)):
            pass


def endless(job):
    for epoch in itertools.count(5):
        helper(job, epoch)
        if epoch == 8:
            break


def helper(job, value):
    for _ in job.steps(value):
        pass


def nested(job):
    for stage in "ab":
        for epoch in range(3):
            helper(job, (stage, epoch))


def with_iterations_that_train_nothing(job):
    for index, name in enumerate("abcdef"):
        if index in (0, 3):
            continue
        helper(job, name)


def into_an_attribute(job):
    trainer = SimpleNamespace()
    for trainer.epoch in range(3):
        helper(job, trainer.epoch)


def counting_from_one(job):
    for epoch in range(3):
        epoch += 1
        helper(job, epoch)


def with_while(job):
    while len(job.seen) < 3:
        helper(job, None)


def with_counters(job):
    trainer = SimpleNamespace(seen=0)
    epoch = 0
    while epoch < 6:
        epoch += 1
        trainer.seen += 10
        helper(job, (epoch, trainer.seen))
        epoch += 1


FOR_LOOPS = [
    plain,
    on_one_line,
    with_a_bar,
    endless,
    nested,
    with_iterations_that_train_nothing,
    into_an_attribute,
    counting_from_one,
]
SCRIPT_CODE = {function.__code__ for function in (*FOR_LOOPS, helper, with_while, with_counters)}


def turns(job):
    return [[position.turn for position in place] for place in job.places]


@pytest.mark.parametrize("script", FOR_LOOPS)
def test_a_second_run_goes_on_from_any_iteration(script):
    first = Job(script)
    assert len(first.seen) >= 3
    for index, place in enumerate(first.places):
        second = Job(script, resume_at=place)
        assert (second.seen, turns(second)) == (first.seen[index:], turns(first)[index:])


def test_a_while_loop_counts_on_from_the_iteration_that_it_resumes():
    first = Job(with_while)
    assert turns(first) == [[0], [1], [2]]
    assert turns(Job(with_while, resume_at=first.places[2])) == [[2], [3], [4]]


def test_an_iteration_builds_on_the_counters_that_it_found():
    first = Job(with_counters)
    assert first.seen == [(1, 10), (3, 20), (5, 30)]
    assert Job(with_counters, first.places[1], first.counters[0]).seen == first.seen[1:]


@pytest.mark.parametrize(
    ("script", "is_traced"),
    [(plain, False), (endless, False), (with_while, False), (nested, True), (with_iterations_that_train_nothing, True)],
)
def test_the_usual_loop_over_epochs_needs_no_tracing(script, is_traced):
    assert set(Job(script).traced) == {is_traced}


def test_a_loop_that_has_become_too_short_is_named():
    (position,) = Job(plain).places[3]
    position.label = Job(endless).places[3][0].label
    with pytest.raises(UsageError, match=r"iteration 4 of the `for epoch` loop in plain\(\)"):
        Job(plain, resume_at=[position])


def test_an_earlier_tracer_is_put_back():
    def tracer(*_):
        return None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        Job(nested, resume_at=Job(nested).places[4])
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
