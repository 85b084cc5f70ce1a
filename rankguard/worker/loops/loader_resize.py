"""Takes the position in the data from a checkpoint to another number of ranks, or another batch size."""

import os

from rankguard.errors import UsageError
from rankguard.faults.phrases import count
from rankguard.worker.local_state.batching import Batching, obstacle
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.recovery.repair import Repair
from rankguard.worker.step.cursor import Cursor


class LoaderResize:
    """Each rank decides alone, and all alike: after a fault, some may have done so already."""

    def __init__(self, monitor: Monitor, cursor: Cursor, repair: Repair) -> None:
        self._monitor = monitor
        self._cursor = cursor
        self._repair = repair
        self._ranks = int(os.environ.get("WORLD_SIZE", "1"))

    @property
    def resized(self) -> bool:
        return self._repair.resized

    def give_up(self, problem: str) -> None:
        """Returns only if the user allows the epoch to start again."""
        if not self._monitor.schedule.restart_epoch:
            raise UsageError(
                f"{problem}. Resume as the checkpoint was saved, or add --restart_epoch to start the epoch again, "
                "which repeats its samples so far"
            )
        self._monitor.advise(f"the epoch starts again (--restart_epoch), so its samples so far are repeated: {problem}")

    def check_items(self, loaders: list[str]) -> None:
        """`loaders` are protected items, as beside job.steps()."""
        if loaders and self.resized and self._cursor.step and not self._cursor.ended:
            self.give_up(f"{loaders[0]!r} cannot find its place {self._change()}: its state is each rank's own")

    def move(self, resumable: ResumableLoader, per_step: int) -> None:
        has_begun = bool(resumable.position or resumable.start)
        if not (self.resized or (has_begun and self._is_cut_otherwise(resumable, per_step))):
            if has_begun and not resumable.batching:  # an older checkpoint; the next one is to record it
                resumable.set_epoch(self._cursor.epoch)
                resumable.batching = resumable.describe(per_step)
            return
        if self._cursor.finishing:  # it takes no more batches
            resumable.restart_epoch()
            return
        problem = self._continue_epoch(resumable, per_step) if has_begun else self._state_problem(resumable)
        if problem:
            self.give_up(
                f"the loader ({type(resumable.loader).__name__}) cannot find its place in epoch {self._cursor.epoch} "
                f"{self._change()}: {problem}"
            )
            resumable.restart_epoch()

    def _is_cut_otherwise(self, resumable: ResumableLoader, per_step: int) -> bool:
        earlier = resumable.batching
        if earlier and not earlier.cuts_like(resumable.describe(per_step)):
            resumable.set_epoch(self._cursor.epoch)  # the batch size may follow from it
            return not earlier.cuts_like(resumable.describe(per_step))
        if earlier and earlier.samples:
            return False
        return not self._has_saved_length(resumable)

    def _has_saved_length(self, resumable: ResumableLoader) -> bool:
        """A loader's length may follow from its epoch, and it is not known in which one it was noted."""
        length = self._cursor.length
        if not length or not resumable.length or resumable.length == length:
            return True
        for epoch in range(self._cursor.epoch, -1, -1):
            resumable.set_epoch(epoch)
            if resumable.length == length:
                return True
        return False

    def _continue_epoch(self, resumable: ResumableLoader, per_step: int) -> str:
        """Returns the problem, if the loader cannot go on where it was."""
        earlier = resumable.batching
        length = self._cursor.length
        if earlier and earlier.samples:
            length = earlier.batches
        if resumable.exhausted or (length and resumable.position == length):
            problem = self._state_problem(resumable)
            resumable.skip_rest_of_epoch()
            return problem
        resumable.set_epoch(self._cursor.epoch)
        now = resumable.describe(per_step)
        if problem := obstacle(earlier or now, now, same_ranks=not self.resized):
            return problem
        earlier = earlier or self._infer_batching(now)
        if not earlier:
            return (
                "the checkpoint does not record its batch size, and that cannot be worked out; one that is saved "
                "after resuming as before does record it"
            )
        rest = now.after(earlier, resumable.position)
        resumable.continue_with(rest)
        self._monitor.advise(f"epoch {self._cursor.epoch} continues {self._change()}, {_describe_rest(rest)}")
        return ""

    def _infer_batching(self, now: Batching) -> Batching | None:
        """An older checkpoint has only the number of batches in an epoch, and the number of ranks."""
        if not self._cursor.length or (self.resized and now.replicas != self._ranks):
            return None
        earlier = now.with_length(self._cursor.length, self._repair.saved_ranks if self.resized else now.replicas)
        if earlier:
            self._monitor.advise(
                f"the checkpoint does not record its batch size. With the same dataset and sampler, its "
                f"{self._cursor.length} batches in an epoch mean that it was {earlier.batch_size}"
            )
        return earlier

    def _state_problem(self, resumable: ResumableLoader) -> str:
        return "it keeps a state from one epoch to the next" if resumable.state_outlasts_epoch() else ""

    def _change(self) -> str:
        if self.resized:
            return f"on {count(self._ranks, 'rank')} instead of {self._repair.saved_ranks}"
        return "with other batches than the checkpoint's"


def _describe_rest(rest: Batching) -> str:
    """For the log."""
    text = f"after {rest.start} of its {rest.samples} samples"
    if rest.end < rest.samples:
        return f"{text}; drop_last leaves out the last {rest.samples - rest.end}"
    if rest.end > rest.samples:
        return f"{text}; its last batch is padded with {count(rest.end - rest.samples, 'sample')} from its first"
    if (rest.end - rest.start) % rest.replicas:
        return f"{text}; the rest does not divide by the ranks, so at its end their batches differ by one sample"
    return text
