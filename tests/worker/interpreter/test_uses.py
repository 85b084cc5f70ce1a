"""The names that code reads, assigns and changes."""

import textwrap

import pytest

from rankguard.worker.interpreter.bytecode import Uses, flow_of, line_of, uses_after, uses_in_loop, uses_of


def code_of(body):
    namespace = {}
    exec("def main(a, b, self):\n" + textwrap.indent(body, " "), namespace)
    return namespace["main"].__code__


@pytest.mark.parametrize(
    ("body", "grown", "mutated"),
    [
        ("a.append(DATA[b])", "a", ""),
        ("a.extend(x for x in DATA)", "a", ""),
        ("self.seen.add(b)", "seen", ""),
        ("a['val'].append(b)", "a", ""),
        ("hook(a.append)", "a", ""),
        ("a += [b]", "a", ""),
        ("self.total += b if a else DATA[0]", "total", ""),
        ("a *= b", "", "a"),
        ("a[b] = DATA[b]", "", "a"),
        ("a[1:b] = DATA[b:]", "", "a"),
        ("a[:, b] = DATA[1:3]", "", "a"),
        ("a['a'][b] = 1", "", "a"),
        ("a[DATA[b] if b else 0] = 1", "", "a"),
        ("a[b], TABLE[b] = DATA[0], DATA[1]", "", "a TABLE"),
        ("del a[b], TABLE[:-5]", "", "a TABLE"),
        ("self.buffer[b] += DATA[b]", "", "buffer"),
        ("a[1:b] += DATA", "", "a"),
        ("a.data[b] = 0", "", "a data"),
        ("a.data = b", "", "a"),
        ("self.ema.data.mul_(0.9).add_(DATA, alpha=0.1)", "", "ema data"),
        ("a.detach().view(-1)[b] = 0", "", "a"),
        ("a.clone()[b] = 0", "", ""),
        ("a[b].zero_()", "", "a"),
        ("a.setdefault(b, []).append(DATA)", "a", "a"),
        ("a.sort(key=b)", "", "a"),
        ("a.pop(*b)", "", "a"),
        ("with job.update(a): pass", "", "job"),
        ("random.shuffle(self.order)", "", "order"),
        ("heappush(a, (b, DATA))", "", "a"),
        ("return next(a, b)", "", "a"),
        ("np.maximum.at(a, b, DATA)", "", "a"),
        ("np.multiply(DATA, b, out=a[0], where=b)", "", "a"),
        ("torch._foreach_lerp_(a, DATA, 0.1)", "", "torch a"),
        ("return a.__len__() + b[0] <= DATA.mean(), a == b, a >= b", "", ""),
        ("def inner(): a.append(1)", "a", ""),
        ("[a.pop() for _ in b]", "", "a"),
    ],
)
def test_changes_are_put_down_to_the_name_that_is_changed(body, grown, mutated):
    uses = uses_of(code_of(body))
    assert (uses.grown, uses.mutated) == (set(grown.split()), set(mutated.split()))


def test_reads_assignments_and_globals():
    uses = uses_of(code_of("global SEEN\nSEEN = a.size\nx, self.y = b\ndel self.z\nsetattr(self, 'w', LIMIT)"))
    assert uses.globals == {"SEEN", "LIMIT", "setattr"}
    assert uses.read == {"a", "size", "b", "self", "setattr", "LIMIT"}
    assert uses.assigned == {"SEEN", "x", "y", "z", "w"}


@pytest.mark.parametrize(
    ("body", "clocks"),
    [
        ("t0 = time.time()", "t0"),
        ("self.start = t0 = perf_counter()", "start t0"),
        ("t0, count = time.monotonic(), 0", "t0"),
        ("count, t0 = a, datetime.now(b)", "t0"),
        ("t0 = t1\nt1 = time.time()\ndt = t1 - t0", "t0 t1"),
        ("dt = time.time() - a\nrate = f(time.time())\nx = a.time", ""),
    ],
)
def test_clocks_are_readings_and_not_what_is_derived_from_them(body, clocks):
    assert uses_of(code_of(body)).clocks == set(clocks.split())


EPOCHS = code_of(
    """
before = 1
for epoch in a:
    early = time.time()
    try:
        for step in b:
            with job.update():
                inside = early
            hook(lambda: NESTED)
    except OSError:
        handled = 1
    late = 1
after = early
"""
)


def test_the_uses_of_a_loop_leave_out_what_is_around_it():
    _, steps = flow_of(EPOCHS).loops
    uses = uses_in_loop(EPOCHS, steps)
    assert uses.assigned == {"step", "inside"}
    assert uses.globals == {"job", "hook", "NESTED"}
    assert uses.clocks == {"inside"}


def test_the_uses_after_a_point_stop_at_the_given_one():
    epochs, steps = flow_of(EPOCHS).loops
    in_epoch = {"step", "inside", "handled", "late"}
    assert uses_after(EPOCHS, steps.head, until=epochs.head).assigned == in_epoch
    assert uses_after(EPOCHS, steps.head).assigned == in_epoch | {"epoch", "early", "after"}


def test_uses_unite():
    first = uses_of(code_of("a.append(X)"))
    second = uses_of(code_of("b[0] = t = time()"))
    assert Uses() | first | second == uses_of(code_of("a.append(X)\nb[0] = t = time()"))


def test_the_line_of_a_name_is_its_first_assignment_or_else_its_first_mention():
    code = code_of("print(a, self.x)\nprint(b)\nself.x = 1\ndef inner():\n y = b\nself.x = 2")
    assert [line_of(code, name) for name in ("x", "b", "y", "absent")] == [4, 3, 6, None]


@pytest.mark.parametrize(
    ("body", "used"),
    [
        ("print(len(a), len(self.loader.dataset))", "self"),
        ("print(len(a), list(a))", "a"),
        ("print(len(a[0]), len(b()))", "a b"),
    ],
)
def test_a_name_that_is_only_measured_is_not_used(body, used):
    uses = uses_of(code_of(body))
    assert uses.used - {"print", "len", "list"} == set(used.split())
    assert "a" in uses.read
