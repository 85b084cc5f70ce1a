"""The control flow that is read from bytecode: loops, and the depth of the stack."""

import ast
import asyncio.base_events
import contextlib
import difflib
import inspect
import sys
import tokenize
from types import CodeType

import pytest

from rankguard.worker.interpreter.bytecode import flow_of


def loops_at_marks(source):
    """Runs a function with that body, and gives the loops around each call of here(). Its first line is line 1."""
    seen = []

    def here():
        frame = sys._getframe(1)
        seen.append(flow_of(frame.f_code).loops_around(frame.f_lasti))
        return [0]

    tree = ast.parse("def main(): pass")
    tree.body[0].body = ast.parse(source).body
    namespace = {"here": here, "contextlib": contextlib}
    exec(compile(tree, "<test>", "exec"), namespace)
    namespace["main"]()
    return seen


LONG_BODY = "    x = [epoch, epoch + 1]\n" * 100


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("here()", []),
        ("for step in here(): pass", []),
        ("for step in [0]: pass\nhere()", []),
        ("for step in [0]: pass\nelse: here()", []),
        ("for step in [0]:\n here()\n break", []),
        ("for epoch in [0]:\n for step in [0]:\n  here()", [1, 2]),
        ("for epoch in [0]:\n for step in [0]:\n  here()\n  break", [1]),
        ("for epoch in [0]:\n for step in here(): pass", [1]),
        (f"for epoch in [0]:\n{LONG_BODY}    here()", [1]),
        ("for step in [0]:\n with contextlib.nullcontext():\n  here()", [1]),
        ("for step in [0]:\n try: 1 / step\n except ZeroDivisionError: here()", [1]),
        ("for step in [0]:\n try: 1 / step\n except ZeroDivisionError:\n  here()\n  continue\n break", [1]),
        ("try: 1 / 0\nexcept ZeroDivisionError: here()\nfor step in [0]: pass", []),
        ("n = 0\nwhile n < 2:\n n += 1\n here()", [2]),
        ("n = 0\nwhile n < 2:\n n += 1\n if n == 1: continue\n here()", [2]),
        ("n = 0\nwhile (n < 2 and\n  n < 3):\n n += 1\n if n == 1: continue\n here()", [2]),
        ("n = 0\nwhile True:\n n += 1\n if n == 1: continue\n here()\n if n > 2: break", [2]),
        ("n = 0\nwhile n < 2:\n for step in [0]:\n  n += 1\n  here()", [2, 3]),
        ("n = 0\nwhile n < 2:\n while n < 2:\n  n += 1\n  if n:\n   here()\n   continue\n  n += 1", [2, 3]),
    ],
)
def test_the_loops_around_a_call_are_found_outermost_first(source, lines):
    assert {tuple(loop.line for loop in loops) for loops in loops_at_marks(source)} == {tuple(lines)}


def test_a_for_loop_has_its_targets_and_the_slot_of_its_iterator():
    [(outer, middle, inner)] = loops_at_marks(
        "global last\n"
        "for epoch, (name, *rest) in [(0, 'ab')]:\n"
        " copy = epoch\n"
        " while copy == 0:\n"
        "  for last in [0]: copy = last + 1; here()"
    )
    assert (outer.is_for, outer.targets, outer.iterator_depth) == (True, {"epoch", "name", "rest"}, 0)
    assert (middle.is_for, middle.targets, middle.iterator_depth) == (False, set(), None)
    assert (inner.is_for, inner.targets, inner.iterator_depth) == (True, {"last"}, 1)
    assert inner.body < middle.body < outer.body


def test_delegating_to_a_generator_is_no_loop():
    def batches(loader):
        yield from loader

    assert flow_of(batches.__code__).loops == []


def nested_code(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@pytest.mark.parametrize("module", [asyncio.base_events, contextlib, difflib, tokenize])
def test_the_flow_agrees_with_the_compiler_on_real_code(module):
    source = inspect.getsource(module)
    flows = [flow_of(code) for code in nested_code(compile(source, "<test>", "exec"))]
    whiles = [node.lineno for node in ast.walk(ast.parse(source)) if isinstance(node, ast.While)]
    assert sorted(loop.line for flow in flows for loop in flow.loops if not loop.is_for) == sorted(whiles)
    for flow in flows:
        assert max(flow.depths.values()) <= flow.code.co_stacksize
        for loop in flow.loops:
            assert min(flow.depths[offset] for offset in loop.body) >= flow.depths[loop.head]
