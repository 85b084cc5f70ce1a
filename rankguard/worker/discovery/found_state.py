"""The state that the script has not named, in one attempt: when it is found, captured, refused and restored."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import TypeVar

from rankguard.errors import UsageError
from rankguard.state.format.local_state import FOUND, RESIZED, SAVED_RANKS, LocalState
from rankguard.state.memory.local_buffers import StepPoint
from rankguard.worker.callbacks import Callback
from rankguard.worker.discovery import edits, sharing
from rankguard.worker.discovery.ignored import Ignored
from rankguard.worker.discovery.initial_state import InitialState
from rankguard.worker.discovery.iterators import Iterators
from rankguard.worker.discovery.later_writes import LaterWrites
from rankguard.worker.discovery.restorer import Restorer
from rankguard.worker.discovery.script.reach import Reach
from rankguard.worker.discovery.script.roots import GIVEN, Roots, set_values
from rankguard.worker.discovery.script.scope import Scope
from rankguard.worker.discovery.values import encoding
from rankguard.worker.discovery.values.construction import Builder
from rankguard.worker.discovery.values.coverage import Coverage
from rankguard.worker.discovery.values.kinds import Kinds
from rankguard.worker.discovery.values.paths import is_under, root_of, shown, split_path
from rankguard.worker.discovery.values.secrets import Secrets
from rankguard.worker.discovery.values.variables import Variables
from rankguard.worker.discovery.watch.context import Context
from rankguard.worker.discovery.watch.tree import Tree
from rankguard.worker.frameworks.interface import Framework
from rankguard.worker.interpreter.bytecode import Uses, uses_after
from rankguard.worker.interpreter.frames import UNBOUND
from rankguard.worker.interpreter.script_code import ScriptCode
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.local_state.stateful import is_stateful
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.found_state import FoundState
from rankguard.worker.step.commit import Committer

T = TypeVar("T")

_FIRST_STEPS = 16  # in which a script is refused; later, ending the job would cost more than it saves
_CLOSELY_WATCHED_STEPS = 3  # of a loop
_SMALL_BYTES = 1 << 16
_COSTLY_BYTES = 16 << 20  # a step


class Search:
    """What the search for state keeps for the whole process."""

    def __init__(
        self,
        function: Callable[..., object],
        script: ScriptCode,
        script_frames: Callable[[], list[FrameType]],
        callbacks: Sequence[Callback],
    ) -> None:
        self.script = script
        self.script_frames = script_frames
        self.ignored = Ignored(callbacks)
        self.initial = InitialState(function, self.ignored.has_name)
        self.announced: set[str] = set()


class Discovery(FoundState):
    """It is the LocalStateOwner of the entries too."""

    def __init__(
        self,
        search: Search,
        framework: Framework,
        generators: RngSet,
        monitor: Monitor,
        protected: Protected,
        committer: Committer,
    ) -> None:
        super().__init__()
        self._search = search
        self._monitor = monitor
        self._protected = protected
        self._committer = committer
        self._roots = Roots(search.script_frames)
        self._reach = Reach(search.script)
        kinds = Kinds(search.script, framework.inspector(protected.objects), framework.generator)
        is_mentioned = self._reach.read.__contains__
        self._codec = encoding.Codec(
            kinds, Builder(kinds), protected.objects, framework.generator, Secrets(), is_mentioned
        )
        self._coverage = Coverage(protected, kinds)
        self._iterators = Iterators(framework, generators, protected.objects, monitor.advise)
        self._types = edits.VariableTypes(kinds)
        self._context = Context(
            self._codec,
            self._coverage,
            self._reach,
            self._iterators,
            is_ignored=search.ignored.has_place,
            is_shadowed=self._roots.is_shadowed,
            on_variable_assigned=self._types.note,
        )
        self.made_between_loops = self._context.made_between_loops
        self._tree: Tree | None = None
        self._later_writes: LaterWrites | None = None
        self._loop_uses = Uses()
        self._work: dict[str, object] = {}
        self._uncommitted: list[str] = []  # the keys of items that have just become shared
        self._gone_items: list[str] = []
        self._is_stale = False
        self._commits_in_loop = 0
        self._reviewed_step = 0
        committer.saver.owners.append(self)
        committer.saver.before_save = self._capture
        committer.add_items = self._share_large_state

    @property
    def is_empty(self) -> bool:
        return not (self._tree and self._tree.entries)

    # The attempt

    def enter(self) -> None:
        self._search.initial.enter(self._codec, self._iterators.tracks)

    def ignore(self, names: Iterable[str]) -> None:
        self._search.ignored.names.update(name.replace('"', "'") for name in names)
        self._is_stale = True

    def note_work(self, function: object) -> None:
        self._work[f"every {len(self._work)}"] = function

    def ignores(self, loader: object) -> bool:
        names = self._search.ignored.names
        if not names:
            return False
        parts = (loader, getattr(loader, "dataset", loader))
        values = [root.get(name) for root in self._roots.on_stack().values() for name in names]
        values += [frame.f_globals.get(name) for frame in self._roots.stack() for name in names]
        return "loader" in names or any(value is part for value in values for part in parts)

    def call_once(self, function: Callable[[], T]) -> T:
        return self._search.initial.call_once(function)

    def needs_new_process(self) -> bool:
        return not self._search.initial.can_put_back()

    def unhook(self) -> None:
        self._iterators.unhook()
        self._roots.leave()

    def close(self) -> None:
        self._iterators.close()
        self._roots.leave()
        self._search.initial.leave()

    # Its loops

    def enter_loop(self, index: int, loader: object, replayed: Callable[[str], bool]) -> None:
        frames = self._roots.stack()
        scope = Scope(frames)
        for frame in frames:
            self._reach.add_code(frame.f_code, frame.f_globals)
        self._context.loop = index
        self._context.loader = loader
        self._commits_in_loop = 0
        self._roots.enter(frames, scope, self._entries())
        self._set_given(loader)
        has_new_items = self._coverage.update()
        if tree := self._tree:
            self._follow_code_between_loops(tree, replayed)
        if not tree or has_new_items or self._is_stale:
            tree = self._build_again()
        if sharing.share_replicated(tree, self._protected):
            self._coverage.update()
            tree = self._build_again()
        self._later_writes = LaterWrites(self._search.script, self._reach, scope, self._search.ignored.has_name)
        self._loop_uses = self._reach.with_callees(
            scope.in_loop | self._reach.calls_of(self._work), self._reach.implicit
        )
        tree.expect_writes(self._loop_uses.assigned & self._reach.assigned_attributes, self._loop_uses.mutated)
        rest = self._loop_uses
        for frame in frames:
            rest |= self._reach.with_callees(uses_after(frame.f_code, frame.f_lasti))
        self._search.initial.written_in_loops |= rest.assigned | rest.grown | rest.mutated
        self._note_types()
        self._check_ignored()

    def leave_loop(self) -> None:
        self._roots.leave()
        self._announce()

    def note_update(self, entering: bool) -> None:
        if not (self._later_writes and self._tree):
            return
        if entering:
            block = self._later_writes.enter_block(self._tree)
            self._committer.effect_is_unproven = not block.names <= self._tree.changed
            self._committer.tail_may_write = block.tail_may_write
        else:
            self._later_writes.leave_block(self._tree)

    def _capture(self, point: StepPoint) -> None:
        if not (tree := self._tree):
            return
        tree.at_vote = point is StepPoint.BEFORE_UPDATE
        tree.at_step_start = point is StepPoint.STEP_START
        tree.capture(thorough=tree.at_step_start or self._commits_in_loop <= _CLOSELY_WATCHED_STEPS)
        self._commits_in_loop += point is StepPoint.AFTER_UPDATE
        if tree.at_step_start:
            self._review(tree)
        if self._context.problems:
            self._report_problems()

    def _share_large_state(self) -> bool:
        step = self._committer.cursor.step
        if not self._tree or step.bit_count() != 1 or step == self._reviewed_step:
            return False
        steps = max(1, step // 2)
        self._reviewed_step = step
        paths = sharing.share_equal(self._tree, self._protected, self._committer.exchange)
        for path in paths:
            self._note_shared(path)
        self._uncommitted += [FOUND + path for path in paths]
        for root, size in self._tree.written.items():
            if size > _COSTLY_BYTES * steps and step > 2 and not any(is_under(path, root) for path in paths):
                self._monitor.advise(
                    f"{shown(root)!r} is large, changes often, and is not the same on all ranks, so steps copy it; "
                    f"job.ignore({shown(root)!r}) avoids that if it need not come back after a fault"
                )
        self._tree.written.clear()
        self._announce()
        return bool(paths)

    def save(self, local_state: LocalState) -> None:
        if self._tree:
            local_state.update(self._tree.entries)
            local_state[edits.ENTRY_NAME] = self._types.entry

    def load(self, local_state: LocalState) -> None:
        """`restore` does that, at its own moment."""

    # Restoring

    def claim_items(self, keys: Iterable[str]) -> set[str]:
        gone = set()
        for key in keys:
            path = key.removeprefix(FOUND)
            if key not in self._protected.items:
                value = self._restorer(self._variables([path]), {}).current_at(path)
                if value is UNBOUND or self._search.ignored.has_name(shown(path)):
                    gone.add(key)
                    continue
                self._protected.add_found(key, value)
                self._note_shared(path)
        self._coverage.update()
        self._gone_items = [key.removeprefix(FOUND) for key in gone]
        return gone

    def restore(self, local_state: LocalState) -> None:
        entries = _by_path(local_state)
        if RESIZED in local_state:  # these are rank 0's, and no other rank is to draw or read the same
            own = (encoding.GENERATOR, encoding.ITERATOR)
            entries = {path: data for path, data in entries.items() if not data.startswith(own)}
        new, retyped = self._types.compare(local_state.get(edits.ENTRY_NAME), self._variable_values())
        from_checkpoint = SAVED_RANKS in local_state
        if from_checkpoint:
            entries = {path: data for path, data in entries.items() if root_of(path) not in retyped}
        entries = {path: data for path, data in entries.items() if not self._search.ignored.has_path(path)}
        roots = self._variables(entries)
        restorer = self._restorer(roots, entries)
        restorer.run()
        gone = [*restorer.unused, *self._gone_items]
        if not from_checkpoint:
            for path, why in (dict.fromkeys(gone, "the set-up no longer has it") | restorer.failures).items():
                self._monitor.note_inexact(shown(path), why)
        elif text := edits.describe_edits(new, gone + self._types.gone, [*retyped, *restorer.failures]):
            self._monitor.inform(text)
        for prefix, name in map(split_path, entries):
            if (variables := roots.get(prefix)) and variables.has(name) and name not in variables.names:
                variables.names.append(name)
        lost = [*restorer.unused, *restorer.failures]
        restored = {path: data for path, data in entries.items() if not any(is_under(path, other) for other in lost)}
        if restored or self._context.shared or self._protected.items.keys() - self._roots.protected.values.keys():
            self._build(roots.values(), restored, restorer.homes)

    @contextlib.contextmanager
    def keeping_values(self) -> Iterator[None]:
        tree = self._tree
        assert tree
        tree.capture(thorough=True)
        before = self._entries()
        yield
        tree.capture(thorough=True)
        now = self._entries()
        moved = {root_of(path) for path, data in before.items() if now.get(path) != data}
        entries = {path: data for path, data in before.items() if root_of(path) in moved}
        entries = {path: data for path, data in entries.items() if not data.startswith(encoding.ITERATOR)}
        if entries:
            restorer = self._restorer(self._variables(entries), entries)
            restorer.run()
            self._build(self._variables({}).values(), before, tree.homes | restorer.homes)

    def small_values(self) -> LocalState:
        entries = self._tree.entries.items() if self._tree else ()
        is_small = (len(data) < _SMALL_BYTES and not data.startswith(encoding.ITERATOR) for _, data in entries)
        return dict(entry for entry, small in zip(entries, is_small, strict=True) if small)

    def put_back(self, entries: LocalState) -> None:
        by_path = _by_path(entries)
        if not by_path:
            return
        for frame in self._roots.stack():
            self._reach.add_code(frame.f_code, frame.f_globals)
        self._set_given(None)
        self._coverage.update()
        self._restorer(self._variables(by_path) | self._roots.on_stack(), by_path).run()

    def written_by(self, uses: Uses, entries: LocalState) -> set[str]:
        uses = self._reach.with_callees(uses)
        written = uses.assigned | uses.grown | uses.mutated
        if self._tree:
            written |= uses.read & self._tree.changed_by_use
        return {name for name in entries if not written.isdisjoint(re.findall(r"\w+", shown(name.removeprefix(FOUND))))}

    # The tree

    def _entries(self) -> LocalState:
        return _by_path(self._tree.entries) if self._tree else {}

    def _set_given(self, loader: object) -> None:
        items = self._protected.items.values()
        named = {item.key: item.value for item in items if is_stateful(item.value) and not item.key.startswith(FOUND)}
        set_values(self._roots.protected, named)
        set_values(self._roots.given, {"loader": loader, **self._work, **self._codec.kinds.inspector.roots()})

    def _variables(self, paths: Iterable[str]) -> dict[str, Variables]:
        """By prefix, in the order of the search. With the globals of the script's modules that these paths name."""
        known = {prefix: root.value for prefix, root in self._tree.roots.items()} if self._tree else {}
        of_modules = {prefix: variables for prefix, variables in known.items() if variables.is_of_module}
        for prefix, _ in map(split_path, paths):
            module = sys.modules.get(prefix[:-1])
            if prefix not in of_modules and module and self._search.script.owns_module(module):
                of_modules[prefix] = Variables(prefix, vars(module))
        roots = self._roots
        return {roots.protected.prefix: roots.protected, **of_modules, **roots.frames, GIVEN: roots.given}

    def _restorer(self, roots: dict[str, Variables], entries: LocalState) -> Restorer:
        return Restorer(self._codec, self._coverage, self._iterators, roots, entries)

    def _build_again(self) -> Tree:
        return self._build(self._variables({}).values(), self._entries(), self._tree.homes if self._tree else {})

    def _build(self, roots: Iterable[Variables], saved: LocalState, homes: dict[int, str]) -> Tree:
        self._is_stale = False
        tree = Tree(self._context, roots, saved, homes)
        tree.expect_writes(self._loop_uses.assigned & self._reach.assigned_attributes, self._loop_uses.mutated)
        self._tree = tree
        return tree

    def _follow_code_between_loops(self, tree: Tree, replayed: Callable[[str], bool]) -> None:
        tree.set_roots(self._variables({}).values())
        tree.at_vote = False
        tree.replayed = lambda path: path.startswith(GIVEN) or replayed(path)
        tree.capture(thorough=True)
        tree.recheck()
        tree.replayed = None

    def _review(self, tree: Tree) -> None:
        if self._committer.cursor.step.bit_count() == 1:
            tree.recheck()
        if self._uncommitted and all(map(self._protected.is_committed, self._uncommitted)):
            self._uncommitted = []
            self._coverage.update()
            self._build_again()

    def _note_shared(self, path: str) -> None:
        item = self._protected.items[FOUND + path]
        if not is_stateful(item.value):
            self._context.shared[path] = item

    # What the user is told

    def _variable_values(self) -> dict[str, object]:
        roots = (variables for variables in self._variables({}).values() if variables.prefix != GIVEN)
        return {
            root.prefix + name: root.get(name)
            for root in roots
            if root is not self._roots.protected
            for name in root.names
        }

    def _note_types(self) -> None:
        for path, value in self._variable_values().items():
            self._types.note(path, value)

    def _report_problems(self) -> None:
        problems = self._context.problems
        self._context.problems = []
        for place, why, cure in problems:
            name = shown(place.path)
            where = self._reach.line_of(place.names[-1]) or self._reach.line_of(place.names[0])
            advice = f"{cure[:1].upper()}{cure[1:]}, or call job.ignore({name!r}) if it need not come back"
            if self._committer.cursor.step < _FIRST_STEPS:
                raise UsageError(f"{name!r}{where} cannot come back after a fault: {why}. {advice}.")
            self._monitor.note_inexact(name, f"{why}{where}. {advice}")

    def _announce(self) -> None:
        paths = [*self._entries(), *(key.removeprefix(FOUND) for key in self._protected.items if key.startswith(FOUND))]
        names = {self._name_to_announce(path) for path in paths} - self._search.announced
        if names:
            self._search.announced |= names
            self._monitor.inform(f"found state that the script has not named: {edits.names_of(sorted(names))}")

    def _name_to_announce(self, path: str) -> str:
        """A protected object goes by its attribute, and anything else by its variable."""
        return shown(path if path.startswith((self._roots.protected.prefix, GIVEN)) else root_of(path))

    def _check_ignored(self) -> None:
        for name in self._search.ignored.names:
            if not self._reach.mentions(re.split(r"[.\[]", name)[0]) and name not in self._protected.items:
                self._monitor.advise(f"job.ignore() was given {name!r}, but the script has no such variable")


def _by_path(local_state: LocalState) -> LocalState:
    return {name.removeprefix(FOUND): data for name, data in local_state.items() if name.startswith(FOUND)}
