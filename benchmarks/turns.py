"""What both of trainer.py's workloads share: the data, the config, and taking turns with the other job."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

SIDE = sys.argv[1]
TURNS = int(sys.argv[2])
WIDTH = 576  # three hidden layers: 1.0M parameters
CLASSES = 10
BATCH = 128
STEPS_IN_A_TURN = 10
WARM_UP = 20
STEPS = WARM_UP + TURNS * STEPS_IN_A_TURN + 1
RANK = int(os.environ["RANK"])


def samples():
    generator = np.random.default_rng(0)
    return generator.standard_normal((8192, WIDTH), np.float32), generator.integers(CLASSES, size=8192, dtype=np.int32)


def own_batches(world_size):
    """Shuffled and shared out, as the trainer does it."""
    inputs, labels = samples()
    generator = np.random.default_rng(1)
    order = generator.permutation(len(inputs)).reshape(-1, world_size, BATCH)[:, RANK]

    def batch(step):
        rows = order[step % len(order)]
        return inputs[rows], labels[rows]

    return batch


def config(backend, backbone, head, loss):
    training = {"numb_steps": STEPS, "training_data": {"factory": samples, "batch_size": BATCH}}
    model = {"backbone": backbone, "head": head}
    return {"backend": backend, "model": model, "loss": loss, "optimizer": {"type": "adamw"}, "training": training}


class Turns:
    def __init__(self):
        other = "plain loop" if SIDE == "trainer" else "trainer"
        self._own, self._other = (os.open(f"{side} {RANK}", os.O_RDWR) for side in (SIDE, other))
        self._steps = -WARM_UP
        self._began = 0.0
        self._seconds = []

    def step(self):
        """Call it at the same point of each step."""
        steps = self._steps
        self._steps += 1
        if steps < 0 or steps % STEPS_IN_A_TURN:
            return
        if steps:
            self._seconds.append((time.perf_counter() - self._began) / STEPS_IN_A_TURN)
        if steps or SIDE == "trainer":
            os.write(self._other, b".")
        if len(self._seconds) < TURNS or SIDE != "trainer":  # nobody ends while the other is timed
            os.read(self._own, 1)
        if len(self._seconds) == TURNS and not RANK:
            Path(f"{SIDE}.json").write_text(json.dumps(self._seconds))
        self._began = time.perf_counter()
