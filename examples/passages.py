"""The text that both GPT examples train on."""

import numpy as np

CONTEXT = 64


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
