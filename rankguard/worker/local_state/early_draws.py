"""Tells whether the random numbers of a set-up that has run ahead are those of the rank that it then gets."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from rankguard.state.format.local_state import LocalState
from rankguard.worker.local_state.rng import GLOBAL, RngSet

_TORCH = GLOBAL + "torch"
_CUDA = GLOBAL + "torch.cuda"
# The functions that seed each global generator, as (module, name).
_SEEDING = {
    GLOBAL + "Python": [("random", "seed")],
    GLOBAL + "numpy": [("numpy.random", "seed")],
    _TORCH: [("torch", "manual_seed"), ("torch.random", "manual_seed")],
    _CUDA: [("torch.cuda", "manual_seed"), ("torch.cuda", "manual_seed_all")],
}


class EarlyDraws:
    """Each attempt of a rank starts with the same generators, and a standby does not know them.

    What it has set up holds for any rank unless it has drawn from a generator that the script had not seeded.
    """

    def __init__(self, generators: RngSet) -> None:
        """Make it as the function is entered."""
        self._generators = generators
        self._at_entry = generators.states()
        self._seeded: set[str] = set()  # before any draw
        self._touched: set[str] = set()
        self._watching = contextlib.ExitStack()
        for name in self._at_entry:
            for module, attribute in _SEEDING.get(name, ()):
                if module in sys.modules:
                    self._watch(name, vars(sys.modules[module]), attribute)

    def close(self) -> None:
        self._watching.close()
        now = self._generators.states()
        self._touched = self._seeded | {name for name, state in now.items() if state != self._at_entry[name]}
        if _TORCH in self._touched:  # its seed is also the devices', whose states cannot be read yet
            self._touched.add(_CUDA)
            self._seeded.add(_CUDA)

    def adopt(self, of_rank: LocalState) -> bool:
        """After `close`. `of_rank` are the states that the rank's attempts start with. False if the draws differ."""
        self._generators.load({name: state for name, state in of_rank.items() if name not in self._touched})
        return all(of_rank.get(name) == self._at_entry[name] for name in self._touched - self._seeded)

    @property
    def at_entry(self) -> LocalState:
        return self._at_entry

    def _watch(self, name: str, namespace: dict[str, Any], attribute: str) -> None:
        original: Callable[..., Any] = namespace[attribute]

        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> Any:
            if self._generators.members[name].get() == self._at_entry[name]:
                self._seeded.add(name)
            return original(*args, **kwargs)

        namespace[attribute] = seed
        self._watching.callback(namespace.__setitem__, attribute, original)
