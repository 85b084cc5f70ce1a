"""What both GPT examples are given: their arguments, and the text to train on."""

import argparse
from pathlib import Path

import numpy as np

CONTEXT = 64


def parse_arguments():
    parser = argparse.ArgumentParser(description="Trains a small GPT.")
    parser.add_argument("--text", type=Path, help="a text file (default: Python's own documentation topics)")
    parser.add_argument("--steps", type=int, default=320)
    parser.add_argument("--out", type=Path, help="a folder for each rank's final state")
    arguments = parser.parse_args()
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    return arguments


def read_passages(path):
    """Rows of CONTEXT + 1 bytes."""
    if path:
        text = path.read_bytes()
    else:
        from pydoc_data.topics import topics

        text = "".join(topics.values()).encode()
    if len(text) <= CONTEXT:
        raise ValueError(f"the text has {len(text)} bytes, and training needs more than {CONTEXT}")
    return np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), CONTEXT + 1)[::CONTEXT].copy()
