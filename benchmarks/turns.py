"""What both of trainer.py's workloads share: the data, the config, and taking turns with the other job."""

import os
import sys

import numpy as np
from taking_turns import Turns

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


def start_turns():
    return Turns(SIDE, ("trainer", "plain loop"), TURNS, STEPS_IN_A_TURN, WARM_UP)
