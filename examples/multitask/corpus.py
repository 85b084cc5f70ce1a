"""Real data that every Python brings: its documentation, and its standard library's source.

A sample is a window of bytes with a label. The last tenth of each text is kept for validation.
"""

import importlib.util
import io
import keyword
import tokenize
from itertools import accumulate
from pathlib import Path

import numpy as np

WINDOW = 12
MODULES = ("argparse", "calendar", "configparser", "difflib", "ftplib", "optparse", "smtplib", "shutil")
KINDS = ("space", "name", "keyword", "string", "comment", "number", "operator")
_KIND_OF = {"NAME": "name", "STRING": "string", "COMMENT": "comment", "NUMBER": "number", "OP": "operator"}


def next_letter(split):
    """Which byte of the documentation follows?"""
    from pydoc_data.topics import topics

    text = _bytes("".join(topics.values()))
    return _windows(text[:-1], text[1:], split)


def next_code(split):
    """The same in source code, for fine-tuning."""
    text = _bytes(_source())
    return _windows(text[:-1], text[1:], split)


def token_kind(split):
    """Is the last byte part of a name, a keyword, a string, a comment...? Python's tokenizer gives the answer."""
    source = _source()
    lines = io.StringIO(source).readlines()
    starts = [0, 0, *accumulate(map(len, lines))]
    kinds = np.zeros(len(source), np.uint8)
    for token in tokenize.generate_tokens(iter(lines).__next__):
        name = tokenize.tok_name[token.type]
        kind = "keyword" if keyword.iskeyword(token.string) else _KIND_OF.get(name, "space")
        if "FSTRING" in name:
            kind = "string"
        row, column = token.start
        end_row, end_column = token.end
        kinds[starts[row] + column : starts[end_row] + end_column] = KINDS.index(kind)
    return _windows(_bytes(source), kinds, split)


def _source():
    return "".join(Path(importlib.util.find_spec(name).origin).read_text(encoding="utf-8") for name in MODULES)


def _bytes(text):
    return np.frombuffer(text.encode("ascii", errors="replace"), np.uint8)


def _windows(text, labels, split):
    inputs = np.lib.stride_tricks.sliding_window_view(text, WINDOW)
    labels = labels[WINDOW - 1 :]
    cut = len(inputs) * 9 // 10
    rows = slice(cut) if split == "train" else slice(cut + WINDOW, None)
    return inputs[rows], labels[rows]
