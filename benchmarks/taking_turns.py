"""Two jobs that are up at once take turns of a few steps, through named pipes in their working folder."""

import json
import os
import time
from pathlib import Path


def make_pipes(folder, sides, ranks):
    for side in sides:
        for rank in range(ranks):
            os.mkfifo(folder / f"{side} {rank}")


class Turns:
    def __init__(self, side, sides, turns, steps_in_a_turn, warm_up):
        """The job needs `warm_up + turns * steps_in_a_turn + 1` steps. The second of `sides` has the first turn."""
        self._rank = int(os.environ["RANK"])
        self._side = side
        self._is_last = side == sides[0]
        other = sides[self._is_last]
        self._own, self._other = (os.open(f"{name} {self._rank}", os.O_RDWR) for name in (side, other))
        self._turns = turns
        self._steps_in_a_turn = steps_in_a_turn
        self._steps = -warm_up
        self._began = 0.0
        self._seconds = []

    def step(self):
        """Call it at the same point of each step."""
        steps = self._steps
        self._steps += 1
        if steps < 0 or steps % self._steps_in_a_turn:
            return
        if steps:
            self._seconds.append((time.perf_counter() - self._began) / self._steps_in_a_turn)
        if steps or self._is_last:
            os.write(self._other, b".")
        if len(self._seconds) < self._turns or not self._is_last:  # nobody ends while the other is timed
            os.read(self._own, 1)
        if len(self._seconds) == self._turns and not self._rank:
            Path(f"{self._side}.json").write_text(json.dumps(self._seconds))
        self._began = time.perf_counter()
