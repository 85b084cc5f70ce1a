"""Every random choice follows from the job's seed and from where it is made, so a checkpoint needs no generator."""

import random

import numpy as np
import xxhash


def derive(seed: int, *place: str | int) -> int:
    """32 bits, which every library takes."""
    return xxhash.xxh32_intdigest(repr((seed, place)).encode())


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
