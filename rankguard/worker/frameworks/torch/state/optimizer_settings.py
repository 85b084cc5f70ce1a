"""An optimizer's groups and options as rank-local state, since a script may set them anywhere in a step.

The shared state has them too, but as they were at the fault. These entries put them back to the top of the step.
"""

import contextlib
import json
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.optim import Optimizer

from rankguard.state.format.local_state import MODES, SAVED_RANKS, LocalState
from rankguard.worker.frameworks.torch.state.edits import Edits, SetUpGroup
from rankguard.worker.frameworks.torch.state.options import OptionReader, Options, assign
from rankguard.worker.frameworks.torch.state.param_groups import Layout, NamedParameters, ParamGroups
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec

# Checkpoints store entries under these names, so the strings must never change. They fit any number of ranks.
_OPTIONS = MODES + "options of "
_SET_UP = MODES + "set-up options of "


@dataclass
class _SetUp:
    protected: list[Options]  # each group's, when the optimizer was protected
    loop: int | None = None  # the first that it is in; None if this attempt has left that out
    groups: list[SetUpGroup] | None = None  # at the start of that loop


# An optimizer that was built outside the function comes to a later attempt as training has left it.
_set_ups: weakref.WeakKeyDictionary[Optimizer, _SetUp] = weakref.WeakKeyDictionary()


class OptimizerSettings:
    """Those of one optimizer, as a LocalStateOwner."""

    def __init__(
        self, key: str, optimizer: Optimizer, named: NamedParameters, tensors: TensorCodec, warn: Callable[[str], None]
    ) -> None:
        self.optimizer = optimizer
        self._keys = [key]  # a later attempt may find it under another one first
        self._sharers = {optimizer}  # of its list of groups
        self.groups = ParamGroups(key, optimizer, named, warn)
        self._tensors = tensors
        self._warn = warn
        self._readers: list[OptionReader] = []
        self._settings: tuple[Layout, list[Options]] = ([], [])
        self._entry = b""
        self._set_up_entry = b""
        self._in_set_up = True
        self._written: tuple[Layout, list[Options]] | None = None  # as the shared state had them
        self._loaded: LocalState | None = None
        self._set_up = _set_ups.setdefault(optimizer, _SetUp(self._read_options()))
        self.groups.cut(len(self._set_up.protected))
        self.groups.take_as_given()

    def share(self, key: str, optimizer: Optimizer) -> bool:
        """Takes on an optimizer that has the same groups, as a wrapper has. False for any other."""
        if optimizer.param_groups is not self.optimizer.param_groups:
            return False
        self._keys.append(key)
        self._sharers.add(optimizer)
        return True

    def note_loop_start(self, loop: int | None) -> None:
        """The set-up ends where the optimizer's first loop starts, even if that loop is finished already."""
        if not self._in_set_up:
            return
        self._in_set_up = False
        self.groups.take_as_given()
        set_up = self._set_up
        if set_up.groups is None:
            set_up.loop = loop
            set_up.groups = SetUpGroup.of_each(self.optimizer, self._read_options())
        at_loop = [group.options for group in set_up.groups]
        self._set_up_entry = json.dumps([set_up.loop, set_up.protected, at_loop]).encode()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """In the block, the optimizer's state_dict() tells of the groups that were added."""
        with contextlib.ExitStack() as hooks:
            for optimizer in self._sharers if self.groups.has_records() else ():
                hooks.enter_context(optimizer.register_state_dict_post_hook(self.groups.write_records, prepend=True))
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """In the block, its load_state_dict() adds those groups."""
        with contextlib.ExitStack() as hooks:
            for optimizer in self._sharers:
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(self.groups.read_records))
                hooks.enter_context(optimizer.register_load_state_dict_post_hook(self.note_written))
            yield

    def save(self, local_state: LocalState) -> None:
        if self._loaded is not None:
            self._put_back(self._loaded)
            self._loaded = None
        if (settings := (self.groups.layout(), self._read_options())) != self._settings:
            self._settings = settings
            self._entry = json.dumps(settings).encode()
        local_state[_OPTIONS + self._keys[0]] = self._entry
        if self._set_up_entry:
            local_state[_SET_UP + self._keys[0]] = self._set_up_entry

    def load(self, local_state: LocalState) -> None:
        """It takes effect at the next save. Until then the shared state is checked, and callbacks may set options."""
        self._loaded = local_state

    def note_written(self, *_: Optimizer) -> None:
        """It has the options that the shared state has."""
        self._in_set_up = False
        self._written = (self.groups.layout(), self._read_options())

    def _read_options(self) -> list[Options]:
        groups = self.optimizer.param_groups
        while len(self._readers) < len(groups):
            self._readers.append(OptionReader(self._tensors))
        return [reader.read(group) for reader, group in zip(self._readers, groups, strict=False)]

    def _put_back(self, local_state: LocalState) -> None:
        if self._written is None:  # it is new, or was each rank's own in a job of another size
            return
        written_layout, written = self._written
        by_callbacks = [_changes(*pair) for pair in zip(written, self._read_options(), strict=False)]
        entry = self._find(_OPTIONS, local_state)
        layout, wanted = json.loads(entry) if entry else self._written
        if layout != written_layout:
            self.groups.fit(layout)
        set_up_entry = self._find(_SET_UP, local_state)
        if SAVED_RANKS in local_state:
            wanted = self._with_edits(wanted, set_up_entry, by_callbacks)
        if SAVED_RANKS not in local_state or not self._set_up_entry:
            # That of the launch's first attempt: a later one may see another job.step.
            self._set_up_entry = set_up_entry or self._set_up_entry
        by_callbacks += [{}] * len(wanted)
        for group, now, options, changes in zip(
            self.optimizer.param_groups, self._read_options(), wanted, by_callbacks, strict=False
        ):
            assign(group, now, options | changes, self._tensors)

    def _with_edits(self, saved: list[Options], set_up_entry: bytes, by_callbacks: list[Options]) -> list[Options]:
        before = self._set_up_before(set_up_entry)
        set_up = dict(enumerate(self._set_up.groups or ()))
        edited = []
        for index, options in enumerate(saved):
            edits = Edits(self._keys[0], self.optimizer, index, self._tensors, self._warn)
            is_comparable = index < len(before) and index in set_up
            changes = edits.of_set_up(before[index], set_up[index], options) if is_comparable else {}
            edited.append(options | changes)
            if index < len(by_callbacks):
                edits.of_callback(by_callbacks[index], set_up.get(index), options)
        return edited

    def _set_up_before(self, entry: bytes) -> list[Options]:
        """What the set-up gave in the launch that saved, as far as it can be compared with what it gives now."""
        set_up = self._set_up
        if not (entry and set_up.groups):
            return []
        saved: tuple[int | None, list[Options], list[Options]] = json.loads(entry)
        loop, protected, at_loop = saved
        if set_up.loop is not None:
            return at_loop if loop == set_up.loop else []
        # The lines that open an outer loop's first iteration had run then, and have not now. They may set options.
        for before, then, now, group in zip(at_loop, protected, set_up.protected, set_up.groups, strict=False):
            before |= {name: old for name, old in then.items() if old == now.get(name) == group.options.get(name)}
        return at_loop

    def _find(self, prefix: str, local_state: LocalState) -> bytes:
        return next((local_state[prefix + key] for key in self._keys if prefix + key in local_state), b"")


def _changes(before: Options, now: Options) -> Options:
    return {name: option for name, option in now.items() if before.get(name, ...) != option}
