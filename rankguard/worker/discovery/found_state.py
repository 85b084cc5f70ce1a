"""The state that the script has not named, in one attempt: when it is searched for, captured and restored."""

import contextlib
import gc
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import FrameType
from typing import TypeVar

from rankguard.errors import CannotStay
from rankguard.state.format.local_state import FOUND, SAVED_RANKS, LocalState
from rankguard.state.memory.local_buffers import StepPoint
from rankguard.worker.discovery import edits, notices, outer_loops, resuming, sharing
from rankguard.worker.discovery.iterators.following import Iterators
from rankguard.worker.discovery.later_writes import LaterWrites
from rankguard.worker.discovery.loop_start import LoopStart
from rankguard.worker.discovery.script.scope import Scope
from rankguard.worker.discovery.search import Search, SearchRuntime
from rankguard.worker.discovery.values.encoding import ITERATOR, has_tag
from rankguard.worker.discovery.values.paths import shown
from rankguard.worker.discovery.watch.leaves import IteratorNode
from rankguard.worker.discovery.watch.node import Node
from rankguard.worker.frameworks.interface import Framework
from rankguard.worker.interpreter.bytecode import Uses, uses_after
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.found_state import FoundState
from rankguard.worker.step.commit import Committer

T = TypeVar("T")

_CLOSELY_WATCHED_COMMITS = 3  # of a loop or an epoch, to learn in which part of a step each change comes
_SMALL_BYTES = 1 << 16


class Discovery(FoundState):
    """It is the LocalStateOwner of the entries too."""

    def __init__(
        self,
        runtime: SearchRuntime,
        framework: Framework,
        generators: RngSet,
        monitor: Monitor,
        protected: Protected,
        committer: Committer,
    ) -> None:
        super().__init__()
        self._runtime = runtime
        self._monitor = monitor
        self._committer = committer
        self._iterators = Iterators(framework, generators, protected.objects, monitor.advise)
        self._search = Search(runtime, framework, protected, self._iterators)
        self.made_between_loops = self._search.context.made_between_loops
        self._later_writes: LaterWrites | None = None  # once a loop has started
        self._offers = sharing.Offers(self._search)
        self._loop_start: LoopStart | None = None
        self._gone_items: set[str] = set()
        self._has_new_ignored = False
        self._is_starting = False
        self._commits_in_loop = 0
        self._first_step: int | None = None  # of the loop, in this attempt
        self._reviewed_step = 0
        self._epoch = 0
        self._launch_step = 0
        self._changed_names = 0  # as of the last announcement
        committer.saver.owners.append(self)
        committer.saver.before_save = self._capture
        committer.saver.look_again = self._look_again
        committer.offer_item = self._offers.next_digest
        committer.add_offered_item = self._offers.accept

    @property
    def is_empty(self) -> bool:
        return not self._search.tree.entries

    @property
    def has_iterators_in_loader(self) -> bool:
        return bool(self._search.context.inside_loader)

    # The attempt

    def enter(self) -> None:
        self._runtime.initial.enter(self._search.context.codec, self._iterators.tracks)

    def ignore(self, names: Iterable[str]) -> None:
        new = {name.replace('"', "'") for name in names} - self._runtime.ignored.names
        self._runtime.ignored.names |= new
        self._has_new_ignored |= bool(new)

    def ignores(self, loader: object) -> bool:
        names = self._runtime.ignored.names
        if not names:
            return False
        roots = self._search.roots
        values = [variables.get(name) for variables in roots.on_stack().values() for name in names]
        values += [frame.f_globals.get(name) for frame in roots.stack() for name in names]
        parts = (loader, getattr(loader, "dataset", loader))
        return "loader" in names or any(value is part for value in values for part in parts)

    def note_position_read(self) -> None:
        self._search.has_read_position |= not self._later_writes

    def note_work(self, function: object) -> None:
        self._search.work[f"every {len(self._search.work)}"] = function

    def watch(self, objects: Mapping[str, object]) -> None:
        self._search.watched.update(objects)

    def call_once(self, function: Callable[[], T]) -> T:
        return self._runtime.initial.call_once(function)

    def needs_new_process(self) -> bool:
        return not self._runtime.initial.can_put_back()

    def unhook(self) -> None:
        self._iterators.unhook()
        opaque = self.opaque_values()
        self._runtime.initial.forget()
        self._search.forget()
        self._later_writes = None
        self._offers.clear()
        gc.collect()
        opaque.clear()

    def opaque_values(self) -> list[object]:
        return [node.value for node in self._search.tree.nodes() if type(node) is Node]

    def close(self) -> None:
        self._iterators.close()
        self._search.roots.leave()
        self._runtime.initial.leave()

    # Its loops

    def enter_loop(self, index: int, resumable: ResumableLoader | None, replayed: Callable[[str], bool]) -> None:
        search = self._search
        frames = search.roots.stack()
        scope = Scope(frames)
        for frame in frames:
            search.reach.add_code(frame.f_code, frame.f_globals)
        search.context.loop = index
        self._iterators.loader = resumable
        self._iterators.keeps_items = self._runtime.may_rewind
        loader = resumable.loader if resumable else None
        if resumable and resumable.replays and issubclass(type(loader), Iterator) and self._iterators.tracks(loader):
            loader = None  # if a variable keeps it for a later loop, it is followed like one inside a loader
        search.context.loader = loader
        search.roots.enter(frames, scope, [*search.entries, *search.item_paths])
        search.take_given(loader)
        has_other_items = sharing.drop_replaced(search) | search.coverage.update()
        if self._later_writes:
            self._follow_code_between_loops(replayed)
        if not self._later_writes or has_other_items or self._has_new_ignored:
            search.build_again()
        self._has_new_ignored = False
        self._is_starting = True
        self._commits_in_loop = 0
        self._first_step = None
        for node in search.tree.nodes():
            if not node.place.in_state_dict and node.target is None:
                search.kinds.inspector.watch_gradients(node.place.path, node.value)
        self._later_writes = LaterWrites(search, scope)
        self._expect_writes(scope, frames)
        self._loop_start = LoopStart(search) if self._runtime.may_rewind else None
        for path, value in search.values().items():
            search.types.note(path, value)
        notices.check_ignored(search, self._monitor)

    def leave_loop(self) -> None:
        self._iterators.leave_loop()
        self._loop_start = None
        self._search.context.inside_loader.clear()
        self._search.roots.leave()
        notices.announce(self._search, self._monitor)

    def note_loading(self, resumable: ResumableLoader) -> None:
        if not (resumable.replays and resumable.position and not resumable.exhausted):
            self._search.context.inside_loader.clear()
            return
        for node in self._search.tree.active:
            if isinstance(node, IteratorNode):
                node.note_loading()

    def capture_after_loading(self) -> None:
        tree = self._search.tree
        tree.at_vote = False
        tree.at_step_start = False
        tree.capture(thorough=True)

    def with_callees(self, uses: Uses) -> Uses:
        return self._search.reach.with_callees(uses)

    def note_first_iteration(self, frame: FrameType, variables: Mapping[str, bool], uses: Uses) -> None:
        outer_loops.store_first_iteration(self._search, frame, variables, self.with_callees(uses).assigned)

    def read_after_outer_loop(self, live: Iterable[str], assigned: Container[str]) -> LocalState | None:
        return outer_loops.read_at_end(self._search, live, assigned)

    def note_update(self, entering: bool) -> None:
        if self._runtime.is_of_trainer:  # its block ends with the step, and is not the script's code
            return
        if self._later_writes and entering:
            block = self._later_writes.enter_block()
            self._committer.effect_is_unproven = not block.names <= self._search.tree.changed
            self._committer.tail_may_write = block.tail_may_write
        elif self._later_writes:
            self._later_writes.leave_block()

    def save(self, local_state: LocalState) -> None:
        local_state.update(self._search.tree.entries)
        local_state[edits.ENTRY_NAME] = self._search.types.entry

    def load(self, local_state: LocalState) -> None:
        """`restore` does that, at its own moment."""

    # Restoring

    def claim_items(self, keys: Iterable[str]) -> set[str]:
        self._gone_items = resuming.claim_items(self._search, keys)
        return self._gone_items

    def restore(self, local_state: LocalState) -> None:
        resuming.restore(self._search, self._monitor, local_state, self._gone_items)
        if SAVED_RANKS in local_state and self._monitor.page.generation == 0:
            self._launch_step = self._committer.cursor.step
        else:  # this launch has told of them already
            notices.take_new_names(self._search)

    def rewind(self, local_state: LocalState, items_have_changed: bool) -> None:
        # As on a rank that has entered the function again.
        self._offers.clear()
        self._commits_in_loop = 0
        self._first_step = None
        self._reviewed_step = 0
        if self._loop_start is None:
            raise CannotStay("the block of job.attempt() is in a module that was imported after the function's call")
        if self._iterators.needs_peers:
            raise CannotStay("an iterator of the script runs collectives, so all ranks must take its items again")
        self._loop_start.rewind(local_state, items_have_changed)

    def keeping_values(self) -> contextlib.AbstractContextManager[None]:
        return resuming.keeping_values(self._search)

    def small_values(self) -> LocalState:
        entries = self._search.tree.entries.items()
        return {name: data for name, data in entries if len(data) < _SMALL_BYTES and not has_tag(name, data, ITERATOR)}

    def put_back(self, entries: LocalState) -> None:
        resuming.put_back(self._search, entries)

    def written_by(self, uses: Uses, entries: LocalState) -> set[str]:
        uses = self._search.reach.with_callees(uses)
        written = uses.assigned | uses.grown | uses.mutated | (uses.read & self._search.tree.changed_by_use)
        return {name for name in entries if not written.isdisjoint(re.findall(r"\w+", shown(name.removeprefix(FOUND))))}

    # Their parts

    def _follow_code_between_loops(self, replayed: Callable[[str], bool]) -> None:
        search = self._search
        tree = search.tree
        tree.set_roots(search.variables().values())
        tree.at_vote = False
        tree.replayed = lambda path: path.startswith(search.roots.given.prefix) or replayed(path)
        tree.capture(thorough=True)
        tree.recheck()
        tree.replayed = None

    def _expect_writes(self, scope: Scope, frames: list[FrameType]) -> None:
        reach = self._search.reach
        unnamed = reach.methods if self._runtime.is_of_trainer else reach.implicit  # a trainer may call any
        uses = reach.with_callees(scope.in_loop | Uses(read=frozenset(self._search.work)), unnamed)
        later = uses
        for frame in frames:
            later |= reach.with_callees(uses_after(frame.f_code, frame.f_lasti))
        self._search.assigned_later = later.assigned_variables
        self._search.expect(uses)
        self._runtime.initial.written_in_loops |= later.assigned | later.grown | later.mutated

    def _capture(self, point: StepPoint) -> None:
        search = self._search
        step = self._committer.cursor.step
        if self._is_starting:  # only now, since a saved state may have given them other keys
            self._is_starting = False
            if sharing.share_replicated(search):
                search.build_again()
        if self._epoch != self._committer.cursor.epoch:  # what opening a loader changes is no tail's doing
            self._epoch = self._committer.cursor.epoch
            self._commits_in_loop = 0
        if point is StepPoint.AFTER_UPDATE:
            self._iterators.note_commit()
        tree = search.tree
        tree.at_vote = point is StepPoint.BEFORE_UPDATE
        tree.at_step_start = point is StepPoint.STEP_START
        if self._runtime.is_of_trainer:  # what its library writes cannot be foreseen, and no code follows a commit
            tree.capture(thorough=not tree.at_step_start)
        else:
            tree.capture(thorough=tree.at_step_start or self._commits_in_loop <= _CLOSELY_WATCHED_COMMITS)
        if point is StepPoint.AFTER_UPDATE:
            self._commits_in_loop += 1
        if tree.at_step_start:
            self._start_step(step)
        if search.context.problems:
            notices.report_problems(search, self._monitor, step - self._launch_step)

    def _look_again(self) -> None:
        self._search.tree.capture(thorough=True)
        self._search.tree.recheck()

    def _start_step(self, step: int) -> None:
        self._offers.drop_entries_of_committed()
        if self._first_step is None:
            self._first_step = step
        if step.bit_count() == 1 and step != self._reviewed_step:
            self._review(step)
        elif (step - self._first_step).bit_count() == 1:  # what earlier attempts have learnt is forgotten
            self._search.tree.recheck()
        if step > self._first_step and len(self._search.tree.changed) != self._changed_names:
            self._changed_names = len(self._search.tree.changed)
            notices.announce(self._search, self._monitor)

    def _review(self, step: int) -> None:
        """The slower checks, at steps 1, 2, 4 and so on."""
        search = self._search
        steps = max(1, step // 2)
        self._reviewed_step = step
        search.tree.recheck()
        self._offers.renew(steps)
        if step >= notices.FIRST_STEPS:
            notices.warn_of_cost(search, self._monitor, steps)
        search.tree.written.clear()
