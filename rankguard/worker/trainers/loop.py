"""`TrainerLoop`, which is all that the code for a trainer needs of rankguard."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rankguard.errors import UsageError
from rankguard.state.format.local_state import LOADER, LocalState
from rankguard.state.format.tree import Packed, Unpackable, pack, unpack
from rankguard.worker.attempt import Attempt
from rankguard.worker.frameworks.interface import Objects
from rankguard.worker.loops.stages import STEP, Stage, StagePlan, StageRunner

T = TypeVar("T")

_PREFIX = "trainer/"  # checkpoints store the entries under it


@dataclass
class _Kept:
    """A LocalStateOwner. It asks the trainer only after the trainer's code has run, and not at each save."""

    name: str
    read: Callable[[], object]
    write: Callable[[Any], None] | None  # None for a value that never changes
    objects: Objects
    data: bytes = b""

    def update(self) -> None:
        try:
            self.data = pack(self.read(), self.objects).to_bytes()
        except Unpackable as error:
            raise UsageError(f"cannot keep the trainer's {self.name}{error.path}: it is {error.what}") from None

    def value(self) -> Any:
        return unpack(Packed.from_bytes(self.data), self.objects)

    def save(self, local_state: LocalState) -> None:
        local_state[_PREFIX + self.name] = self.data

    def load(self, local_state: LocalState) -> None:
        if self.write and _PREFIX + self.name in local_state:
            self.data = local_state[_PREFIX + self.name]
            self.write(self.value())


class TrainerLoop:
    """What the function of `rankguard.run_trainer` is given."""

    def __init__(self, attempt: Attempt) -> None:
        assert isinstance(attempt.loops, StageRunner)
        self._attempt = attempt
        self._runner = attempt.loops
        self._kept: list[_Kept] = []

    # The set-up

    @property
    def resumes(self) -> bool:
        """Whether `run` will restore the job's state, so that the trainer must not load a checkpoint of its own."""
        return bool(self._attempt.repair.local_state)

    def remember(self, name: str, compute: Callable[[], T]) -> T:
        """Calls `compute` in the job's first set-up. Every later one gets that result, also in a later launch."""
        kept = _Kept(name, compute, None, self._attempt.objects)
        kept.data = self._attempt.repair.local_state.get(_PREFIX + name, b"")
        if not kept.data:
            kept.update()
        self._attempt.committer.saver.owners.append(kept)
        return kept.value()  # type: ignore[no-any-return]

    def protect(self, /, **items: object) -> None:
        """As `job.protect()`."""
        attempt = self._attempt
        _, keys = attempt.protected.add(items)
        attempt.repair.restore(keys)
        attempt.committer.copied_before_work.update(key for key in keys if attempt.protected.is_small(key))

    def keep(self, name: str, read: Callable[[], object], write: Callable[[Any], None]) -> None:
        """Keeps plain values and tensors that are the rank's own. `write` gets what `read` has returned."""
        kept = _Kept(name, read, write, self._attempt.objects)
        self._kept.append(kept)
        self._attempt.committer.saver.owners.append(kept)

    def watch(self, /, **objects: object) -> None:
        """The search for state starts from these too."""
        self._attempt.found.watch(objects)

    def look_into(self, cls: type, leave_out: Iterable[str] = ()) -> None:
        """The search treats a library's class as one of the script's, apart from the attributes of `leave_out`."""
        self._attempt.runtime.search.classes.look_into(cls, leave_out)

    def leave_alone(self, *kinds: type | str) -> None:
        """The search passes over a library's classes, and over the hooks and functions of a package that is named."""
        self._attempt.runtime.search.classes.leave_alone(kinds)

    def ignore(self, *names: str) -> None:
        """As `job.ignore()`."""
        self._attempt.found.ignore(names)

    def inform(self, text: str) -> None:
        """Puts a line on the job's console, once."""
        self._attempt.runtime.monitor.inform(text)

    def run(
        self,
        stages: Mapping[str, Stage],
        first: str,
        after_end: str | None = None,
        loaders: Sequence[Iterable[Any]] = (),
        on_restored: Callable[[], None] = lambda: None,
        changes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Calls stages until one returns None in place of the next one's name. After a fault it calls one again."""
        for name in (STEP, first, after_end):
            if name is not None and name not in stages:
                raise UsageError(f"loop.run() needs a stage {name!r}, and was given {', '.join(map(repr, stages))}")
        for name, items in (changes or {}).items():
            if name not in stages or not self._attempt.protected.items.keys() >= set(items):
                raise UsageError(f"loop.run() takes stages and protected items as changes=, not {name!r}: {items!r}")
        resumables = [self._attempt.new_resumable(loader, f"{LOADER}{index}") for index, loader in enumerate(loaders)]
        for resumable in resumables:
            resumable.sets_epochs = False
            resumable.is_ignored = self._attempt.found.ignores(resumable.loader)
        plan = StagePlan(stages, first, after_end, resumables, self._update_kept, on_restored, changes or {})
        self._runner.run_stages(plan)

    # In a stage

    @property
    def skips_step(self) -> bool:
        """Whether this step is to take its batches, and do nothing with them."""
        return self._runner.skips_step

    def take(self, count: int) -> list[Any]:
        """The step's batches, or fewer at the epoch's end. Call it once, before the step changes anything."""
        return self._runner.take(count)

    def begin_update(self, *values: object) -> None:
        """Returns once all ranks have come here with finite values. The rest of the step is the update."""
        self._runner.begin_update(values)

    def end_epoch(self) -> None:
        """The next `take` opens the loader again."""
        self._runner.end_epoch()

    def note_long_work(self) -> None:
        """Call it before a save, and before each batch of an evaluation, so that they are not taken for a hang."""
        self._runner.allow_long_stage()

    def _update_kept(self) -> None:
        for kept in self._kept:
            kept.update()
