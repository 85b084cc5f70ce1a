"""The batches of each step, which follow from the protected positions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import rankguard
from rankguard.trainer.backend import Backend
from rankguard.trainer.config.tasks import TaskSampler
from rankguard.trainer.data.batches import BatchReader, IterableReader
from rankguard.trainer.data.division import Division, IncompatiblePosition, Position
from rankguard.trainer.data.sources import TRAINING, Sources
from rankguard.trainer.loop.console import ProgressConsole
from rankguard.worker.local_state.batching import Batching
from rankguard.worker.local_state.kept_batches import KeptBatches

SavedPosition = tuple[Any, ...]  # a position, and then its division if that is known


@dataclass
class _Draw:
    """A step's batches from an iterable."""

    step: int
    batches: KeptBatches
    start: Position
    end: Position
    gathered: list[bool]


class TrainingData:
    def __init__(self, job: rankguard.Job, backend: Backend, sources: Sources, console: ProgressConsole) -> None:
        self._job = job
        self._console = console
        self._plan = backend.plan
        self._training = backend.config.training
        self._tasks = TaskSampler(list(backend.tasks), self._plan.probabilities)
        self.tasks = self._tasks.names
        self._readers = [sources.reader(task, TRAINING) for task in self.tasks]
        self._agree_on_divisions()
        self._divisions = [reader.division for reader in self._readers]  # before any carrying over
        self._encoded: dict[Division, str] = {}
        self._saved: list[SavedPosition] = []
        self._positions: list[Position] = []  # what `_saved` means in this launch
        self._last_draw: _Draw | None = None

    def positions_in(self, saved: Sequence[SavedPosition]) -> list[Position]:
        """`saved` is what `to_saved` gave last, unless it is from a checkpoint, or a recovery has put it back."""
        if list(saved) != self._saved:
            for reader, division in zip(self._readers, self._divisions, strict=True):
                reader.division = division
            by_task = zip(self.tasks, self._readers, saved, strict=True)
            self._positions = [self._carry_over(task, reader, *position) for task, reader, position in by_task]
            self._saved = list(saved)
        return list(self._positions)

    def to_saved(self, positions: Sequence[Position]) -> list[SavedPosition]:
        self._saved = [(*position, self._encoded_division(index, position)) for index, position in enumerate(positions)]
        self._positions = list(positions)
        return list(self._saved)

    def seek(self, positions: Sequence[Position]) -> None:
        for reader, position in zip(self._readers, positions, strict=True):
            _, taken = position
            if taken:
                reader.seek(position)

    def draw(self, step: int, positions: list[Position]) -> tuple[str, list[Any]]:
        """Returns the step's task and batches, and moves that task's position on."""
        task = self._tasks.draw(self._plan.seed, step)
        index = self.tasks.index(task)
        reader = self._readers[index]
        if isinstance(reader, IterableReader):
            batches, positions[index] = self._draw_from_iterable(step, reader, positions[index])
        else:
            batches, positions[index] = self._take(reader, positions[index])
        return task, batches

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def _take(self, reader: BatchReader, position: Position) -> tuple[list[Any], Position]:
        batches = []
        for _ in range(self._training.accumulation_steps):
            batch, position = reader.take(position)
            batches.append(batch)
        return batches, position

    def _draw_from_iterable(self, step: int, reader: IterableReader, start: Position) -> tuple[list[Any], Position]:
        """It keeps the batches, so that a step that is done again needs no replay of the pass."""
        last = self._last_draw
        if last and (last.step, last.start) == (step, start) and last.batches.is_unchanged:
            for has_run_out in last.gathered:  # a replaced rank reads them now, and asks the others
                self._job.gather(has_run_out)
            return last.batches.take(), last.end
        self._last_draw = None
        if reader.must_replay_for(start):
            with self._job.phase("finding the place in the training data", self._training.work_timeout):
                reader.seek(start)
        reader.gathered = []
        batches, end = self._take(reader, start)
        kept = KeptBatches(batches, self._job._attempt.objects.version)
        self._last_draw = _Draw(step, kept, start, end, reader.gathered)
        return batches, end

    def _encoded_division(self, index: int, position: Position) -> str:
        """What was carried over ends with its pass, since a rank that sets up later knows nothing of it."""
        epoch, _ = position
        division = self._readers[index].division
        if division.changed_in != epoch:
            division = self._divisions[index]
        if division not in self._encoded:
            self._encoded[division] = division.to_json()
        return self._encoded[division]

    def _agree_on_divisions(self) -> None:
        """Where the ranks' loaders differ, in length say, their batches count as of unknown size."""
        for reader in self._readers:
            if reader.division.is_own and len(set(self._job.gather(reader.division.to_json()))) > 1:
                reader.division = replace(reader.division, batching=Batching(0))

    def _carry_over(self, task: str, reader: BatchReader, epoch: int, taken: int, division: str = "") -> Position:
        """The protected positions stay as they are until a step commits, so each rank comes to the same result."""
        carry_over = self._job._carry_over
        try:
            if division:
                return reader.carry_over(Division.from_json(division), (epoch, taken))
            if taken and reader.division.is_own:
                unknown = "the checkpoint does not record how its ranks divided the data"
                if carry_over.resized:
                    raise IncompatiblePosition(unknown)
                self._console.warn(f"{unknown} of task {task}, so its position holds only on as many ranks as then")
        except IncompatiblePosition as problem:
            if self._plan.first_step + self._job.step < self._training.numb_steps:
                carry_over.give_up(
                    f"the training data of task {task} is split by rank or makes its own batches, and cannot find its "
                    f"place with other ranks or another batch size than the checkpoint's: {problem}"
                )
            return epoch, 0
        return epoch, taken
