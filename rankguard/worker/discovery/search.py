"""The search for state in one attempt: the variables that it starts from, and the tree of what they lead to."""

import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType

from rankguard.state.format.local_state import FOUND, LocalState
from rankguard.worker.callbacks import Callback
from rankguard.worker.discovery.edits import VariableTypes
from rankguard.worker.discovery.ignored import Ignored
from rankguard.worker.discovery.initial_state import InitialState
from rankguard.worker.discovery.iterators.following import Iterators
from rankguard.worker.discovery.restorer import Restorer
from rankguard.worker.discovery.script.reach import Reach
from rankguard.worker.discovery.script.roots import Roots, set_values
from rankguard.worker.discovery.values.construction import Builder
from rankguard.worker.discovery.values.coverage import Coverage
from rankguard.worker.discovery.values.encoding import Codec
from rankguard.worker.discovery.values.kinds import Kinds
from rankguard.worker.discovery.values.library_classes import LibraryClasses
from rankguard.worker.discovery.values.paths import split_path
from rankguard.worker.discovery.values.secrets import Secrets
from rankguard.worker.discovery.values.variables import Variables
from rankguard.worker.discovery.watch.context import Context
from rankguard.worker.discovery.watch.tree import Tree
from rankguard.worker.frameworks.interface import Framework
from rankguard.worker.interpreter.bytecode import Uses
from rankguard.worker.interpreter.script_code import ScriptCode
from rankguard.worker.local_state.stateful import is_object
from rankguard.worker.protected.items import Protected


class SearchRuntime:
    """What the search keeps for as long as the process lasts."""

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
        self.may_rewind = False  # the script has job.attempt() blocks
        self.is_of_trainer = False
        self.classes = LibraryClasses()


class Search:
    def __init__(
        self, runtime: SearchRuntime, framework: Framework, protected: Protected, iterators: Iterators
    ) -> None:
        self.runtime = runtime
        self.protected = protected
        self.roots = Roots(runtime.script_frames)
        self.reach = Reach(runtime.script)
        self.kinds = Kinds(runtime.script, framework.inspector(protected.objects), framework.generator, runtime.classes)
        self.types = VariableTypes(self.kinds)
        self.coverage = Coverage(protected, self.kinds)
        builder = Builder(self.kinds)
        codec = Codec(self.kinds, builder, protected.objects, framework.generator, Secrets(), self.reach.mentions)
        self.context = Context(
            codec,
            self.coverage,
            self.reach,
            iterators,
            is_ignored=runtime.ignored.has_place,
            is_shadowed=self.roots.is_shadowed,
            note_type=self.types.note,
        )
        self.tree = Tree(self.context, [], {}, {})
        self.work: dict[str, object] = {}  # the functions of job.every()
        self.watched: dict[str, object] = {}  # a trainer's objects
        self.has_read_position = False  # the set-up has asked for job.step or job.epoch
        self.assigned_later: frozenset[str] = frozenset()  # variables that the frames can assign from the loop on
        self.loop_uses = Uses()

    @property
    def entries(self) -> LocalState:
        return by_path(self.tree.entries)

    @property
    def item_paths(self) -> list[str]:
        """Of the found state that is shared."""
        return [key.removeprefix(FOUND) for key in self.protected.items if key.startswith(FOUND)]

    def take_given(self, loader: object) -> None:
        """What the script has given to the job."""
        items = self.protected.items.values()
        named = {item.key: item.value for item in items if is_object(item.value) and not item.key.startswith(FOUND)}
        set_values(self.roots.protected, named)
        set_values(self.roots.given, {"loader": loader, **self.work, **self.watched, **self.kinds.inspector.roots()})

    def variables(self, paths: Iterable[str] = ()) -> dict[str, Variables]:
        """By prefix, in the order of the search. With the globals of the script's modules that these paths name."""
        roots = self.tree.roots
        of_modules = {prefix: root.value for prefix, root in roots.items() if root.value.is_of_module}
        for prefix, _ in map(split_path, paths):
            module = sys.modules.get(prefix[:-1])
            if prefix not in of_modules and module and self.runtime.script.owns_module(module):
                of_modules[prefix] = Variables(prefix, vars(module))
        protected = self.roots.protected
        given = self.roots.given
        return {protected.prefix: protected, **of_modules, **self.roots.frames, given.prefix: given}

    def values(self) -> dict[str, object]:
        """Of the script's own variables that are watched, by path."""
        own = (root for root in self.variables().values() if root not in (self.roots.protected, self.roots.given))
        return {root.prefix + name: root.get(name) for root in own for name in root.names}

    def restorer(self, roots: dict[str, Variables], entries: LocalState) -> Restorer:
        return Restorer(self.context.codec, self.coverage, self.context.iterators, roots, entries)

    def value_at(self, path: str) -> object:
        """Or UNBOUND."""
        return self.restorer(self.variables([path]) | self.roots.on_stack(), {}).current_at(path)

    def build(self, roots: dict[str, Variables], saved: LocalState, homes: dict[int, str]) -> None:
        self.tree = Tree(self.context, roots.values(), saved, homes)
        self.expect(self.loop_uses)

    def build_again(self) -> None:
        """With the entries that it has, less those of what is now ignored or shared."""
        self.coverage.update()
        self.build(self.variables(), self.entries, self.tree.homes)

    def forget(self) -> None:
        self.roots.frames = {}
        self.work = {}
        self.watched = {}
        self.context.followed.clear()
        set_values(self.roots.given, {})
        self.tree = Tree(self.context, [], {}, {})

    def expect(self, loop_uses: Uses) -> None:
        self.loop_uses = loop_uses
        self.tree.expect_writes(loop_uses.assigned_attributes, loop_uses.mutated)
        self.tree.expect_variables(self.assigned_later | self.reach.assigned_outside, self.reach.assigned_attributes)


def by_path(local_state: LocalState) -> LocalState:
    """The entries of found state, without the opening of their names."""
    return {name.removeprefix(FOUND): data for name, data in local_state.items() if name.startswith(FOUND)}
