"""The trainers' libraries, which the fork server imports with no flag wherever a worker would get the same."""

import contextlib
import os
import random
import re
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from rankguard.launcher.bootstrap.drivers import open_files, started_driver

LIBRARIES = frozenset(
    {
        *("accelerate", "datasets", "peft", "transformers", "trl"),
        *("lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics"),
    }
)
ANY_VARIABLE = "variables"
# What these libraries load reads these in native code, or by going through all variables.
READ_UNSEEN = re.compile(r"(OMP|OPENBLAS)_NUM_THREADS|(TQDM|FSSPEC|(JE_)?ARROW)_")
# These modules keep a variable as `rank_zero_only.rank` when they are imported, and do nothing else with it.
_KEEP_THE_RANK = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
_HARMLESS_DEVICES = ("/dev/null", "/dev/urandom", "/dev/random")

_unseeded: "weakref.WeakSet[random.Random]" = weakref.WeakSet()


def keeps_the_rank(module: str) -> bool:
    return module in _KEEP_THE_RANK


def set_rank(modules: Iterable[str] = tuple(_KEEP_THE_RANK)) -> None:
    """Gives those modules what their import would have read in this process."""
    for name in modules:
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = int(os.environ.get(_KEEP_THE_RANK[name], 0))


def reseed() -> None:
    """With one seed for all ranks, datasets would give their cache files the same random names."""
    for generator in _unseeded:
        generator.seed()


@contextlib.contextmanager
def noting_unseeded_generators() -> Iterator[None]:
    kind: Any = random.Random
    seed = kind.seed

    def noting(generator: random.Random, a: object = None, version: int = 2) -> None:
        (_unseeded.add if a is None else _unseeded.discard)(generator)
        seed(generator, a, version)

    kind.seed = noting
    try:
        yield
    finally:
        kind.seed = seed


class ProcessTraits:
    """What an import may change, and a fork does not carry over as a fresh process would have it."""

    def __init__(self) -> None:
        self._threads = set(threading.enumerate())
        self._files = open_files().union(_HARMLESS_DEVICES)
        self._generators = _generator_states()

    def objection(self, after_seeding: bool) -> str:
        if driver := started_driver():
            return f"it starts {driver}"
        if threads := set(threading.enumerate()) - self._threads:
            return f"it starts the thread {min(thread.name for thread in threads)}"
        if files := open_files() - self._files:  # ranks would share them
            return f"it keeps {min(files)} open"
        if after_seeding and _generator_states() != self._generators:
            return "it draws random numbers after the script has set a seed"
        return ""


def _generator_states() -> list[object]:
    states: list[object] = [random.getstate()]
    if numpy := sys.modules.get("numpy"):
        states += [numpy.asarray(part).tolist() for part in numpy.random.get_state()]
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().tolist())
    return states
