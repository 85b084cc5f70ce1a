"""Whole lines out of a stream's pieces."""

import io

import pytest
from tqdm import tqdm

from rankguard.launcher.logs.lines import MAX_LINE_BYTES, LineSplitter


@pytest.mark.parametrize("size", [1, 2, 3, 1000])
@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"a\n\nbc\n", b"a\n\nbc\n"),
        (b"a\r\nb\r\n", b"a\nb\n"),
        (b"\r1%\r50%\r100%\ndone\n", b"100%\ndone\n"),
        (b"1%\r100%\r\n", b"100%\n"),
        (b"\r50%\r   \rnote\n", b"note\n"),
    ],
)
def test_the_pieces_do_not_matter(written, shown, size):
    lines = LineSplitter()
    assert b"".join(lines.feed(written[at : at + size]) for at in range(0, len(written), size)) == shown


@pytest.mark.parametrize("size", [1, 50, 10**6])
def test_nested_bars_leave_few_lines(size):
    stream = io.StringIO(newline="")
    for _ in tqdm(range(5), file=stream, mininterval=0, desc="outer"):
        for _ in tqdm(range(50), file=stream, mininterval=0, leave=False):
            pass
    written = stream.getvalue().encode()
    lines = LineSplitter()
    shown = b"".join(lines.feed(written[at : at + size]) for at in range(0, len(written), size)) + lines.close()
    assert written.count(b"\n") > 250 and shown.count(b"\n") <= 2
    assert b"outer: 100%" in shown and b"\x1b" not in shown


def test_an_endless_line_is_cut_once():
    lines = LineSplitter()
    shown = b"".join(lines.feed(b"x" * 65536) for _ in range(100)) + lines.feed(b"x\nnext\n")
    first, second = shown.splitlines()
    assert (first.count(b"x"), second) == (MAX_LINE_BYTES, b"next")
