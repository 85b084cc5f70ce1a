"""Records the code between the job's loops, and takes a later attempt past the iterations that are finished.

Validation, early stopping and the like must not run again on other weights. So a later attempt leaves out the
script's finished outer loops and iterations, and the code that does run again gets the state that it saw at first.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FrameType

from rankguard.state.format.local_state import LocalState
from rankguard.worker.discovery.values.coverage import PROTECTED
from rankguard.worker.interpreter.bytecode import Uses
from rankguard.worker.interpreter.outer_loops.loop import OuterLoop, loops_around
from rankguard.worker.interpreter.outer_loops.position import Iteration, Position, another_path
from rankguard.worker.interpreter.outer_loops.skipping import Skipper
from rankguard.worker.interpreter.outer_loops.tracking import Exit, OuterLoops
from rankguard.worker.local_state.setup_replay import SetupReplay
from rankguard.worker.loops.kept_state import (
    COUNTERS,
    KeptState,
    for_another_size,
    module_structure,
    uses_weights,
    without_large,
)
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.found_state import FoundState
from rankguard.worker.recovery.history import History, Record, has_history
from rankguard.worker.recovery.repair import Repair
from rankguard.worker.recovery.state_transfer import ResumeState
from rankguard.worker.step.commit import Committer


@dataclass
class _Stretch:
    """The code that follows a record, up to the next."""

    record: Record
    entries: LocalState
    uses_weights: bool = False


class BetweenLoops:
    """A LocalStateOwner, which must save after the found state."""

    def __init__(
        self,
        monitor: Monitor,
        committer: Committer,
        protected: Protected,
        found: FoundState,
        repair: Repair,
        setup_replay: SetupReplay,
        script_frames: Callable[[], list[FrameType]],
    ) -> None:
        self.is_on = False
        self.history = History(found)
        self.record: Record | None = None  # of the job's current loop, or its last
        self.script_frames = script_frames
        self._monitor = monitor
        self._committer = committer
        self._cursor = committer.cursor
        self._protected = protected
        self._found = found
        self._setup_replay = setup_replay
        self._kept = KeptState(monitor, protected, found, setup_replay.generators, repair)
        self._outer = OuterLoops(script_frames)
        self._skipper = Skipper(self._outer)
        self._ahead: deque[Record] = deque()  # what this attempt has yet to come by
        self._passed = Record(0, [])  # the last that it has come by
        self._is_skipping = False
        self._stretches: list[_Stretch] = []  # since the last loop's end
        self._found_at_end: LocalState = {}
        self._structure: dict[str, object] = {}
        self._set_up_in: list[OuterLoop] = []  # the loops around calls of job.protect() and job.every() since then
        self._is_starting = False

    def begin(self, state: ResumeState | None, resized: bool) -> None:
        """Before the function of a supervised job is entered."""
        has_records = state is not None and has_history(state.local_state)
        # If no records tell of its earlier loops, the job goes on running them all again.
        self.is_on = has_records or self._cursor.loop <= 0
        if not (state and has_records):
            return
        self.history.read(state.local_state)
        if resized:
            metadata = state.copy.metadata
            sharded = [key for key, layout in metadata.layouts.items() if layout or key in metadata.partitioned]
            for record in self.history.records:
                if record.data:
                    record.keep(for_another_size(record.entries(), sharded))
        self._ahead.extend(self.history.records)
        if not self.history.protects_first:
            self._skip_ahead()

    @property
    def is_past_outer_loop_start(self) -> bool:
        """For a function that was entered before `begin`: whether it may have begun an iteration to be left out."""
        return bool(self._ahead and not self._ahead[0].is_of_job_loop and loops_around(self.script_frames()))

    def close(self) -> None:
        self._outer.close()
        self._set_up_in = []
        self._kept.forget_loop_end()

    # Between two loops

    def note_setup_call(self) -> None:
        """The script has called job.protect() or job.every(), as each attempt must."""
        if not self.is_on:
            return
        if self._ahead:
            self._skip_ahead()
            return
        loops = loops_around(self.script_frames())
        self._set_up_in += loops
        self._note_set_up(self._outer.place)
        self.history.protects_first |= not (loops or self.record)
        self._structure = module_structure(self._protected)

    def note_loop_end(self) -> None:
        if not self.record:
            return
        self._kept.note_loop_end(self._committer.commits.at_loop_end)
        self._found_at_end = self._kept.found_in(self._committer.saver.state)
        self._stretches = [_Stretch(self._with_counts(self.record), self._kept.small())]
        self._structure = module_structure(self._protected)

    def follow_script(self) -> None:
        """From a loop's end to the next one's start."""
        if not self.record:
            return
        # The end of an outer loop matters only if another loop of the job can follow it.
        following = self._found.with_callees(self._outer.uses_after_end())
        self._outer.need_tracing |= not following.read.isdisjoint(("steps", "batches"))
        if self._outer.need_tracing or self._kept.is_large:
            self._outer.follow(self._note_iteration, self._note_call, self._note_exit)

    def _note_call(self, function: CodeType) -> None:
        if uses_weights(function) and not self._stretches[-1].uses_weights:
            self._stretches[-1].uses_weights = True
            if not self._outer.need_tracing:
                self._outer.stop()

    def _note_iteration(self) -> None:
        assert self.record
        place = list(self._outer.place)
        last = self._stretches[-1].record
        self._note_structure(last.enclosing)
        # An iteration that has started no loop of the job leaves no record.
        has_same_loop = last.starts_iteration and len(last.place) == len(place)
        if has_same_loop and last.place[-1].iteration not in self.history.needed:
            self._stretches.pop()
        record = self._with_counts(Record(self.record.index + 1, place, starts_iteration=True))
        counters = json.dumps(self._outer.counters()).encode()
        self._stretches.append(_Stretch(record, self._kept.small() | {COUNTERS: counters}))

    def _note_exit(self, left: Exit) -> bool:
        """Returns whether a later attempt can leave the whole loop out, and go on from here."""
        assert self.record
        self._note_structure(self._stretches[-1].record.enclosing)
        depth = len(left.place) - 1
        is_needed = self.history.needs(self.record.place[depth])
        if any(stretch.record.sets_up for stretch in self._stretches) or (is_needed and not left.top.outer.can_restart):
            return False
        if (found := self._found.read_after_outer_loop(left.live, left.assigned)) is None:
            return False
        if is_needed:
            self._complete(self._stretches[0], self._found_at_end)
        self._found_at_end = found
        self._kept.note_outer_loop_end()
        record = self._with_counts(Record(self.record.index + 1, left.place, exit=left.number))
        self.history.records.append(record)
        self._stretches = [_Stretch(record, self._kept.small())]
        return True

    def _note_structure(self, place: list[Position]) -> None:
        """If the models have changed since the last look, the code at this place must run in each attempt."""
        before = self._structure
        self._structure = module_structure(self._protected)
        if any(self._structure[key] != parts for key, parts in before.items()):
            self._note_set_up(place)

    def _note_set_up(self, place: list[Position]) -> None:
        self.history.needed.update(_iterations(place))
        if self._stretches:
            self._stretches[-1].record.sets_up = True

    # The start of a loop

    def find_loop(self, index: int) -> int:
        """The script starts a loop. Returns its index, which is `index` unless iterations were left out."""
        if not self.is_on:
            return index
        if self._ahead:
            self.record = self._ahead.popleft()
            self._is_skipping = False
            if not self.record.is_of_job_loop:
                raise another_path(self.record.place[-1])
            self._outer.return_to(self.record.place, self.record.index, self._has_ended)
            return self.record.index
        if self.record and not self._stretches:  # its end was not seen
            self._stretches = [_Stretch(self._with_counts(self.record), {})]
            self._found_at_end = self._kept.found_in(self._committer.saver.state)
        self._outer.locate(index, self._note_iteration)
        place = list(self._outer.place)
        around = {position.run for position in place}
        for stretch in self._stretches[1:]:
            if stretch.record.place[-1].run in around:
                self.history.records.append(stretch.record)
            else:  # the outer loop has ended since, and a later attempt lets it end in the same way
                self._stretches[0].uses_weights |= stretch.uses_weights
        self._note_needed(index)
        self.record = Record(index, place)
        self.history.records.append(self.record)
        self._is_starting = True
        return index

    def note_first_iterations(self) -> None:
        """Nothing tells when a first iteration began, so what its top has assigned seems to be from the set-up."""
        for position, top in zip(self._outer.place, self._outer.tops, strict=True):
            if self.record and position.first_index == self.record.index and not top.is_plain:
                self._found.note_first_iteration(top.outer.frame, top.carried, top.uses)

    def is_replayed(self, path: str) -> bool:
        """Whether a later attempt runs the code again that has assigned this variable since the last loop."""
        index = self.record.index if self.record else 0
        tops = zip(self._outer.place, self._outer.tops, strict=True)
        repeating = [top for position, top in tops if position.first_index < index]
        return not repeating or repeating[-1].assigns_anew(path)

    def pass_finished_loop(self, index: int) -> None:
        if self.record:
            self._put_back(self.record)
        else:
            self._setup_replay.recall_loop_end(index)

    def save(self, local_state: LocalState) -> None:
        if self._is_starting:  # only now are the found values those of this loop's start
            self._is_starting = False
            self._complete_records(self._kept.found_in(local_state))
        self.history.save(local_state)

    def load(self, local_state: LocalState) -> None:
        self.history.load(local_state)

    def _with_counts(self, record: Record) -> Record:
        record.step = self._cursor.step
        record.epoch = self._cursor.epoch
        return record

    def _note_needed(self, index: int) -> None:
        place = self._outer.place
        tops = self._outer.tops
        new = [(position, top) for position, top in zip(place, tops, strict=True) if position.first_index == index]
        if any(top.outer in self._set_up_in for _, top in new):
            self.history.needed.update(_iterations(place))
        self._set_up_in = []
        # Nothing tells when a loop's first iteration began, so a change may be from before it.
        could_change = not new or not new[0][1].is_plain
        self._note_structure(place if could_change else place[: -len(new)])

    def _complete_records(self, found_at_start: LocalState) -> None:
        self._note_makers()
        history = self.history
        for loop, _, _ in history.drop_finished():
            self._monitor.inform(
                f"part of an earlier iteration of an outer loop in {loop.partition(':')[0]}() runs again after a "
                "fault, since it protects state, changes a model's layers or hooks, or makes an object still in use"
            )
        for stretch in self._stretches:
            if any(stretch.record is record for record in history.records):
                self._complete(stretch, self._found_at(stretch.record, found_at_start))
        self._stretches = []
        self._found_at_end = {}
        self._kept.forget_loop_end()
        history.update_entries()

    def _complete(self, stretch: _Stretch, found: LocalState) -> None:
        entries = stretch.entries | without_large(found)
        if self._needs_weights(stretch):
            bytes_kept = sum(len(record.data) for record in self.history.records)
            entries |= self._kept.large(found, bytes_kept, warns=stretch.uses_weights or self._kept.hides_use)
        stretch.record.keep(entries)

    def _found_at(self, record: Record, at_start: LocalState) -> LocalState:
        """They are read only in the job's loops. What the top of an iteration may write is as the last one left it."""
        if not record.starts_iteration:
            return self._found_at_end
        written = self._found.written_by(self._outer.tops[len(record.place) - 1].uses, at_start)
        found = {name: data for name, data in at_start.items() if name not in written}
        return found | {name: data for name, data in self._found_at_end.items() if name in written}

    def _needs_weights(self, stretch: _Stretch) -> bool:
        kept = self._kept
        if not stretch.record.starts_iteration:
            return stretch.uses_weights or kept.hides_use or not kept.is_large
        if kept.hides_use and not kept.is_large:
            return not self._outer.tops[len(stretch.record.place) - 1].is_plain
        return stretch.uses_weights

    def _note_makers(self) -> None:
        """An object was made at the top of this iteration, or else after the last loop."""
        assert self.record
        tops = self._outer.tops
        for path, index in self._found.made_between_loops.items():
            if index != self.record.index or path.startswith(PROTECTED):  # job.protect() has told of that
                continue
            names = re.findall(r"\w+", path.rpartition(":")[2])
            is_in_top = any(self._assigns(top.uses, names) for top in tops)
            is_in_rest = any(self._assigns(top.uses_of_rest, names) for top in tops)
            makers = list(self.record.place) if is_in_top or not all(top.is_plain for top in tops) else []
            if self._stretches and (is_in_rest or not is_in_top):
                self._stretches[0].record.sets_up = True
                makers += self._stretches[0].record.enclosing
            self.history.makers[path] = _iterations(makers)

    def _assigns(self, uses: Uses, names: list[str]) -> bool:
        return not self._found.with_callees(uses).assigned.isdisjoint(names)

    # A later attempt

    def _skip_ahead(self) -> None:
        if self._is_skipping or not self._ahead or self._ahead[0].is_of_job_loop:
            return
        record = self._ahead[0]

        def on_arrival() -> None:
            self._is_skipping = False
            self._protected.objects.note_loop_start(None)
            self._put_back(self._ahead.popleft())

        self._is_skipping = True
        if record.exit is None:
            self._skipper.skip_to(record.place, lambda: self._set_counts(record), on_arrival)
        else:
            self._skipper.skip_past(record.place, record.exit, lambda: self._set_counts(self._passed), on_arrival)

    def _put_back(self, record: Record) -> None:
        self._passed = record
        self._set_counts(record)
        self._setup_replay.next_loop = record.index + 1 if record.is_of_job_loop else record.index
        entries = record.entries()
        self._kept.put_back(entries)
        if COUNTERS in entries:
            self._outer.set_counters(json.loads(entries[COUNTERS]))
        if (depth := self._depth_of_needless_rest(record)) is None:
            self._skip_ahead()
        else:
            self._skipper.skip_rest(depth, then=self._skip_ahead)

    def _depth_of_needless_rest(self, record: Record) -> int | None:
        """An iteration may run again only for what its top sets up. Its validation, say, must not act twice."""
        if record.starts_iteration or record.sets_up or not self._ahead or self._ahead[0].is_of_job_loop:
            return None
        runs = [position.run for position in record.enclosing]
        run = self._ahead[0].place[-1].run
        return runs.index(run) if run in runs and self._outer.open[runs.index(run)].can_restart else None

    def _set_counts(self, record: Record) -> None:
        """The resumed loop loads the cursor again."""
        self._cursor.step = record.step
        self._cursor.epoch = record.epoch

    def _has_ended(self, position: Position) -> bool:
        """Whether the job resumes after this run of an outer loop."""
        return all(other.run != position.run for other in self.history.records[-1].place)


def _iterations(place: Iterable[Position]) -> list[Iteration]:
    return [position.iteration for position in place]
