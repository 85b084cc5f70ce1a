"""Reading and writing the frames of running code. These tests pin what is taken from CPython's internals."""

import contextlib
import sys
import weakref

import pytest
from tqdm import tqdm

from rankguard.errors import UsageError
from rankguard.worker.interpreter import private
from rankguard.worker.interpreter.bytecode import flow_of
from rankguard.worker.interpreter.frames import UNBOUND, loop_iterator, read_variables, script_frames, write_variables
from rankguard.worker.interpreter.script_code import ScriptCode


class Tensor:
    pass


def read(*names):
    return read_variables(sys._getframe(1), names)


def write(**values):
    write_variables(sys._getframe(1), values)


def iterators():
    frame = sys._getframe(1)
    return [loop_iterator(frame, loop) for loop in flow_of(frame.f_code).loops_around(frame.f_lasti) if loop.is_for]


@contextlib.contextmanager
def tracing(function, on_line):
    def trace(frame, event, argument):
        if event == "line":
            on_line(frame)
        return trace if frame.f_code is function.__code__ else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def test_locals_cells_and_free_variables_are_read():
    free = "free"

    def fit(argument):
        local = None
        cell = "cell"
        seen = read("argument", "local", "cell", "free", "late", "late_cell", "absent")
        late = late_cell = local
        return seen, late, lambda: (argument, cell, free, late_cell)

    assert fit(1)[0] == [1, None, "cell", "free", UNBOUND, UNBOUND, UNBOUND]


def test_locals_cells_and_free_variables_are_written_even_if_unbound():
    free = 0

    def fit(argument, kept):
        if not kept:
            late = late_cell = None
        write(argument=1, free=2, late=3, late_cell=4, kept=UNBOUND)
        return late, kept, (lambda: (argument, free, late_cell))()

    assert fit(0, "kept") == (3, "kept", (1, 2, 4))
    assert free == 2


def test_a_suspended_generator_is_read_and_written():
    def count():
        position = 0
        while True:
            yield position
            position += 1

    generator = count()
    next(generator)
    assert read_variables(generator.gi_frame, ["position"]) == [0]
    write_variables(generator.gi_frame, {"position": 10})
    assert next(generator) == 11


def test_the_variables_of_a_module_are_read_and_written():
    namespace = {"read": read, "write": write}
    exec("x = 1\nwrite(x=2)\nseen = read('x', 'absent')", namespace)
    assert namespace["seen"] == [2, UNBOUND]


@pytest.mark.parametrize(
    "access", [lambda frame: read_variables(frame, ["x"]), lambda frame: write_variables(frame, {})]
)
def test_a_value_is_freed_when_the_script_deletes_it(access):
    def fit():
        x = Tensor()
        reference = weakref.ref(x)
        access(sys._getframe())
        del x
        return reference()

    assert fit() is None


def test_reading_under_a_tracer_unbinds_nothing():
    def fit():
        total = 1
        total += read("total")[0]
        return total

    seen = []
    with tracing(fit, lambda frame: seen.append((frame.f_locals.get("total"), *read_variables(frame, ["total"])))):
        assert fit() == 2
    assert seen == [(None, UNBOUND), (1, 1), (2, 2)]


def test_writing_works_in_a_tracer_and_under_one():
    def fit(first, second, third):
        write(second=2)
        return first, second, third

    with tracing(fit, lambda frame: write_variables(frame, {"first": 1})):
        assert fit(0, 0, 3) == (1, 2, 3)


def test_the_iterators_of_enclosing_loops_are_read():
    def fit(epochs, cell):
        for _ in epochs:
            steps = (cell for _ in range(2))
            with contextlib.nullcontext(), contextlib.nullcontext():
                for _ in steps:
                    try:
                        raise OSError
                    except OSError:
                        yield iterators() == [epochs, steps]

    # Enough passes for the interpreter to specialise the loops.
    assert list(fit(iter(range(100)), 0)) == [True] * 200


def test_a_loop_is_seen_from_the_generator_that_drives_it():
    def steps():
        frame = sys._getframe(1)
        epochs, own = flow_of(frame.f_code).loops_around(frame.f_lasti)
        assert flow_of(frame.f_code).instruction_at(frame.f_lasti).offset == own.head
        assert loop_iterator(frame, own).gi_frame is sys._getframe()
        yield loop_iterator(frame, epochs).__length_hint__()

    left = []
    for _ in range(100):
        for count in steps():
            left.append(count)
    assert left == list(range(99, -1, -1))


def test_an_iterator_that_may_be_gone_is_not_read():
    def fit(frames):
        for _ in range(1):
            frames.append(sys._getframe())
            yield
        loop_iterator(sys._getframe(), loop)

    [loop] = flow_of(fit.__code__).loops
    frames = []
    generator = fit(frames)
    next(generator)
    with pytest.raises(ValueError, match="not running"):
        loop_iterator(frames[0], loop)
    with pytest.raises(ValueError, match="not in a for loop"):
        next(generator)


def test_an_unknown_python_is_refused(monkeypatch):
    monkeypatch.setattr(private, "_KNOWN_VERSIONS", ())
    private._header_size.cache_clear()
    with pytest.raises(UsageError, match=r"Use CPython 3\.11 to 3\.14"):
        for _ in range(1):
            iterators()


def test_the_frames_of_the_script_leave_out_other_code():
    def batches():
        yield [frame.f_code.co_name for frame in script_frames(ScriptCode(main), main.__code__)]

    def fit():
        return next(iter(tqdm(batches(), disable=True)))

    def main():
        return fit()

    assert main() == ["main", "fit", "batches"]


def test_without_the_top_frame_the_frames_start_below_the_worker():
    def absent():
        pass

    def fit():
        return [frame.f_code.co_name for frame in script_frames(ScriptCode(fit), absent.__code__)]

    worker = {"__name__": "rankguard.worker.decorator", "fit": fit}
    assert eval(compile("fit()", private.__file__, "eval"), worker) == ["fit"]
    assert fit() == []
