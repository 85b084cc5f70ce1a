"""Which variables a training loop carries from one step to the next."""

import textwrap

import pytest

from rankguard.worker.interpreter.bytecode import flow_of, live_at


def code_of(body, setup="", after=""):
    parts = [setup, "for step in job.steps():", textwrap.indent(body, " "), after]
    namespace = {}
    exec("def main():\n" + textwrap.indent("\n".join(parts), " "), namespace)
    return namespace["main"].__code__


def live_at_head(body, setup="", after=""):
    code = code_of(body, setup, after)
    [head] = [loop.head for loop in flow_of(code).loops if "step" in loop.targets]
    return live_at(code, head)


@pytest.mark.parametrize(
    ("body", "live"),
    [
        ("loss = f(step)\nprint(loss)", ""),
        ("loss = f(step)\ntotal += loss", "total"),
        ("a, b = b, a\nc, d = f(a, b)\ng(c, d)", "a b"),
        ("loss = f()\nif step == 10_000: best = loss\nprint(best)", "best"),
        ("if step: x = 1\nelse: x = 2\nprint(x)", ""),
        ("if step % 2: continue\nx = f(previous)\nprevious = x", "previous"),
        ("for part in f(): loss = part\nprint(loss)", "loss"),
        ("with job.update():\n norm = f()\nprint(norm)", ""),
        ("with a(), b() as c:\n with d():\n  loss = f(c)\n g(loss)\ng(loss)", ""),
        ("with contextlib.suppress(OSError):\n rate = f()\nprint(rate)", "rate"),
        ("with contextlib.suppress(OSError):\n with a():\n  x = f()\n g(x)", ""),
        ("try: batch = f()\nexcept OSError: pass\ng(batch)", "batch"),
        ("try: batch = f()\nexcept OSError as error:\n g(error)\n continue\ng(batch)", ""),
        ("try: f()\nexcept OSError: failures += 1", "failures"),
        ("try:\n with a():\n  x = f()\nexcept OSError: g(x)", "x"),
        ("try: x = f()\nfinally: g()\ng(x)", ""),
        ("if step: x = f()\nif step: del x", ""),
        ("xs = [f(x) for x in g()]\ng(xs, {k: v for k, v in g()})", ""),
        ("g([x for x in g()])\ng(x)\nx = f()", "x"),
        ("g([x for x in g()])\nx = f()\ng(x)", ""),
        ("x = f()\ng(lambda: x, sum(x * y for y in g()))", ""),
        ("g(lambda: x)\nx = f()", "x"),
        ("x = f()\nif x:\n g([x * y for y in g()])\n break", ""),
        ("global seen\nseen += 1", ""),
        ("x = f()\nmodel.eval()\ng(vars(args), x)", ""),
        ("match f():\n case [x, *rest]: g(x, rest)\n case {'k': y}: z = y\ng(z)", "z"),
        ("x = yield total\ntotal = x", "total"),
        ("".join(f"x{i} = f({i})\n" for i in range(300)) + "total += x299", "total"),
    ],
    ids=lambda text: text[:60],
)
def test_only_what_a_later_step_reads_is_live(body, live):
    assert live_at_head(body) == set(live.split())


def test_what_is_read_after_the_loop_is_live():
    assert live_at_head("loss = f()\nother = f()", setup="used = f()\ng(used)", after="return loss") == {"loss"}


def test_a_cell_of_a_closure_from_outside_the_loop_is_always_live():
    assert live_at_head("scale = f()", setup="hook(lambda: scale)") == {"scale"}
    assert live_at_head("scale = f()", setup="hook([lambda: scale for _ in g()])") == {"scale"}
    assert live_at_head("scale = f()", setup="scale = 1\ng([scale for _ in g()])") == set()


@pytest.mark.parametrize("call", ["locals()", "vars()", "eval('x')", "exec('x')"])
def test_code_that_can_read_any_variable_keeps_all_live(call):
    assert live_at_head(f"x = f()\ng({call})") == {"step", "x"}


def test_free_variables_are_always_live():
    count = 0

    def reset():
        nonlocal count
        count = 0

    assert live_at(reset.__code__, 0) == {"count"}


def test_super_reads_self():
    class Trainer:
        def fit(self):
            super().fit()

    assert "self" in live_at(Trainer.fit.__code__, 0)


def test_an_offset_in_a_cache_counts_as_its_instruction():
    code = code_of("x = f(y)\ny = g(x)")
    flow = flow_of(code)
    call = next(offset for offset in sorted(flow.loops[0].body) if flow.instructions[offset].opname == "CALL")
    assert live_at(code, call + 2) == live_at(code, call) == set()
    assert live_at(code, flow.loops[0].head) == {"y"}
