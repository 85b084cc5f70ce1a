"""The loaders of one attempt's loops. One that an earlier loop used goes on from there: its generators have moved."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import FrameType

from rankguard.state.format.local_state import LOADER, LocalStateOwner
from rankguard.worker.interpreter.frames import read_variables
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.loops.between_loops import BetweenLoops

_REMEMBERED = 3
_SEARCH_WIDTH = 256


class Loaders:
    def __init__(
        self,
        between: BetweenLoops,
        owners: list[LocalStateOwner],
        make: Callable[[Iterable[object], str], ResumableLoader],
    ) -> None:
        """`make` is given a loader and its key, which starts the names of its entries."""
        self._between = between
        self._owners = owners
        self._make = make
        self._keys: dict[ResumableLoader, str] = {}  # in the order of their last use

    def open(self, loader: Iterable[object], index: int, resumes: bool) -> ResumableLoader:
        """For the loop of this index. If that `resumes`, the loaders of iterations that were left out come back too."""
        record = self._between.record
        history = self._between.history
        resumable = self._find(loader) or self._add(loader, (record and record.loader_key) or f"{LOADER}{index}")
        key = self._keys.pop(resumable)
        if resumes and history.loaders:
            for path, value in _variables(self._between.script_frames()):
                is_new = value is not loader and not self._find(value)
                if path in history.loaders and is_new and isinstance(value, Iterable):
                    self._add(value, history.loaders[path])
        kept = [other for other in self._keys if other.carries_state][-_REMEMBERED:]
        for other in [other for other in self._keys if other not in kept]:
            other.close()
            self._owners.remove(other)
            del self._keys[other]
        self._keys[resumable] = key
        resumable.end_epoch()
        if record:
            record.loader_key = key
        return resumable

    def note_names(self, current: ResumableLoader | None) -> None:
        """As a new loop starts, for a later attempt that resumes it."""
        keys = {id(other.given): key for other, key in self._keys.items() if other is not current}
        variables = _variables(self._between.script_frames()) if keys and self._between.is_on else ()
        self._between.history.loaders = {path: keys.pop(id(value)) for path, value in variables if id(value) in keys}

    def close(self) -> None:
        for resumable in self._keys:
            resumable.close()

    def _find(self, loader: object) -> ResumableLoader | None:
        return next((resumable for resumable in self._keys if resumable.given is loader), None)

    def _add(self, loader: Iterable[object], key: str) -> ResumableLoader:
        resumable = self._make(loader, key)
        self._keys[resumable] = key
        self._owners.append(resumable)
        return resumable


def _variables(frames: list[FrameType]) -> Iterator[tuple[str, object]]:
    """The variables that the frames' code mentions, and their members."""
    for frame in frames:
        code = frame.f_code
        names = code.co_varnames + code.co_cellvars + code.co_freevars
        values = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
        values.update(zip(names, read_variables(frame, names), strict=True))
        for name, value in values.items():
            yield f"{code.co_name}:{name}", value
            for key, member in islice(_members(value), _SEARCH_WIDTH):
                yield f"{code.co_name}:{name}.{key}", member


def _members(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, dict):
        return enumerate(value.values())
    return vars(value).items() if type(value).__dictoffset__ and not isinstance(value, type) else ()
