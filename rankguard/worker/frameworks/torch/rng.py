"""torch's random generators."""

import ctypes
import struct
from typing import Any

import numpy as np
import torch

from rankguard.worker.local_state.rng import Rng, Twister, standard_generator

# A CPU generator's state: its seed, the words left plus one, whether it is seeded, the next word, and then the words.
_HEAD = struct.Struct("<8si4sQ")
_WORDS = 624


def torch_generator(generator: torch.Generator) -> Rng:
    def get() -> bytes:
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)  # numpy() would run several operators

    def put(data: bytes) -> None:
        generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    twister = Twister(_split, _join) if generator.device.type == "cpu" else None
    return Rng(get, put, twister)


def _split(state: bytes) -> tuple[Any, int, bytes]:
    seed, left, seeded, _ = _HEAD.unpack_from(state)
    words = np.frombuffer(state, "<u8", _WORDS, _HEAD.size)
    return words, _WORDS + 1 - left, seed + seeded + state[_HEAD.size + words.nbytes :]


def _join(words: Any, index: int, rest: bytes) -> bytes:
    head = _HEAD.pack(rest[:8], _WORDS + 1 - index, rest[8:12], index)
    return b"".join([head, words.astype("<u8").tobytes(), rest[12:]])


def cuda_generator() -> Rng:
    """That of the current device. A job that never starts CUDA is not made to."""

    def get() -> bytes:
        return torch.cuda.get_rng_state().numpy().tobytes() if torch.cuda.is_initialized() else b""

    def put(data: bytes) -> None:
        if data:
            torch.cuda.init()  # or torch would put this off, and then let an earlier manual_seed() overrule it
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        elif torch.cuda.is_initialized():  # nothing had been drawn then
            torch.cuda.manual_seed(torch.cuda.initial_seed())

    return Rng(get, put)


def any_generator(value: object) -> Rng | None:
    return torch_generator(value) if isinstance(value, torch.Generator) else standard_generator(value)
