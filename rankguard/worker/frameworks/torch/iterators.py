"""Makes the iterators that the script takes from a DataLoader know their positions."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from rankguard.state.format.tree import ArrayCodec
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.loader import ResumableDataLoader, torch_iter, unhooked
from rankguard.worker.frameworks.torch.rng import any_generator
from rankguard.worker.local_state.attributes import EpochAttributes
from rankguard.worker.local_state.loader_iterator import LoaderIterator, position_of
from rankguard.worker.local_state.rng import RngSet, find_generators
from rankguard.worker.local_state.stateful import is_stateful

_KEY = "loader"  # checkpoints store it


@dataclass
class _Known:
    """What a loader's iterators share. It must not keep the loader alive, or its workers would never end."""

    generators: RngSet
    attributes: EpochAttributes | None = None
    latest: ResumableDataLoader | None = None  # only if the loader keeps state


class DataLoaderIterators:
    def __init__(self, generators: RngSet, arrays: ArrayCodec) -> None:
        self._generators = generators
        self._arrays = arrays
        self._known: dict[int, _Known] = {}
        self._opened: weakref.WeakSet[ResumableDataLoader] = weakref.WeakSet()
        self._originals: dict[Any, Callable[..., Any]] = {}
        kinds: list[type] = [DataLoader, *DataLoader.__subclasses__()]
        for kind in kinds:
            self._hook(kind)
        self._hook_later_kinds()

    def keeps_state(self, value: Any) -> bool:
        # Accelerate's wrapper passes for a DataLoader, and only the one inside it has a position.
        return issubclass(type(value), DataLoader) and (is_stateful(value) or bool(value.persistent_workers))

    def latest(self, loader: Any) -> ResumableDataLoader | None:
        known = self._known.get(id(loader))
        return known.latest if known else None

    def unopened(self, loader: Any) -> LoaderIterator:
        known = self._known.get(id(loader)) or self._get_to_know(loader)
        resumable = known.latest
        if resumable is None:
            proxy: Any = weakref.proxy(loader)
            resumable = ResumableDataLoader(proxy, _KEY, known.generators, {}, self._arrays)
            if known.attributes:
                resumable.attributes = known.attributes.for_another_iterator()
            known.attributes = resumable.attributes
            known.latest = resumable if self.keeps_state(loader) else None
            self._opened.add(resumable)
        return _DataLoaderIterator(loader, resumable, self.keeps_state(loader))

    def position_before_workers(self, loader: Any) -> bytes:
        if self.latest(loader) or is_stateful(loader):
            return b""
        return position_of(ResumableDataLoader(loader, _KEY, RngSet({}), {}, self._arrays))

    def unhook(self) -> None:
        if self._originals and "__init_subclass__" in vars(DataLoader):
            del DataLoader.__init_subclass__
        for kind, original in self._originals.items():
            kind.__iter__ = original
        self._originals.clear()
        for resumable in self._with_workers():  # so that later epochs go on with those workers
            iterator = _DataLoaderIterator(resumable.loader, resumable, keeps_state=True)
            kept = private.PersistentIterator(iterator, iterator.begin)
            vars(resumable.loader)[private.PERSISTENT_ITERATOR] = kept

    def close(self) -> None:
        self.unhook()
        for resumable in self._with_workers():
            vars(resumable.loader)[private.PERSISTENT_ITERATOR] = None
        for resumable in list(self._opened):
            resumable.close()
        self._known.clear()

    def _with_workers(self) -> list[ResumableDataLoader]:
        opened = [known.latest for known in list(self._known.values()) if known.latest]
        return [resumable for resumable in opened if not is_stateful(resumable.loader)]

    def _get_to_know(self, loader: Any) -> _Known:
        known = _Known(RngSet(self._generators.members | find_generators(loader, _KEY, any_generator)))
        self._known[id(loader)] = known
        weakref.finalize(loader, self._known.pop, id(loader), None)
        return known

    def _hook_later_kinds(self) -> None:
        """The function may import torchdata, as Accelerate's prepare() does."""

        def init_subclass(kind: Any, /, **options: Any) -> None:
            super(DataLoader, kind).__init_subclass__(**options)  # type: ignore[misc]
            self._hook(kind)

        DataLoader.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment,method-assign]

    def _hook(self, kind: Any) -> None:
        if vars(kind).get("__iter__") is not torch_iter(kind):
            return

        @functools.wraps(kind.__iter__)
        def open_epoch(loader: Any) -> LoaderIterator:
            if (latest := self.latest(loader)) and not (latest.exhausted or loader.persistent_workers):
                self._known[id(loader)].latest = None  # the script may go on with both epochs
            iterator = self.unopened(loader)
            iterator.begin()
            return iterator

        self._originals[kind] = unhooked(kind.__iter__)
        vars(open_epoch)["unhooked"] = self._originals[kind]
        kind.__iter__ = open_epoch


class _DataLoaderIterator(LoaderIterator):
    """It has the length and the attributes of torch's."""

    resumable: ResumableDataLoader

    def __len__(self) -> int:
        return len(getattr(self.loader, private.index_source(self.loader)))

    def __getattr__(self, name: str) -> Any:
        if name == "resumable" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.resumable.running, name)
