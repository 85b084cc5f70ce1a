"""A job with no framework: its state is numpy arrays and plain values, and it communicates through `job.gather()`."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

from rankguard.errors import UsageError
from rankguard.state.format.device_buffer import DeviceBuffer
from rankguard.state.format.local_state import LocalState
from rankguard.state.format.shards import Ranks, Shard, ranks_of
from rankguard.state.format.tree import CustomNode, Packed, Raw, Unpackable, new_buffer, unpack
from rankguard.worker.frameworks.inspection import Inspector
from rankguard.worker.frameworks.interface import CollectiveHandler, GroupRendezvous, Objects, ProcessGroups, Reading
from rankguard.worker.local_state.rng import Rng, RngSet, standard_generator
from rankguard.worker.local_state.stateful import is_stateful


class NumpyCodec:
    """The ArrayCodec that adds nothing: `pack` itself knows numpy's arrays."""

    def to_raw(self, value: object) -> tuple[Any, Raw | DeviceBuffer] | None:
        return None

    def from_raw(self, description: Any, raw: Raw, share: bool) -> object:
        raise ValueError("a job with no framework has only numpy's arrays")

    def from_entry(self, entry: bytes, share: bool = False) -> object:
        raise ValueError("only torch's modules have buffers")

    def shard(self, value: object) -> Shard | None:
        return None

    def members(self, value: object) -> CustomNode | None:
        return None


class PlainObjects(NumpyCodec):
    """Objects that have no wrappers, shards or rank-local state."""

    warmup_steps = 1
    runs_ahead = False
    reads_device = False

    def ranks_in(self, group: Any) -> Ranks:
        rank = int(os.environ.get("RANK", "0"))
        size = int(os.environ.get("WORLD_SIZE", "1"))
        if not (isinstance(group, list | tuple | range | set) and all(member in range(size) for member in group)):
            raise Unpackable("in a group that is neither a mesh nor a list of this job's ranks")
        if rank not in group:
            raise Unpackable("in a group that does not have this rank in it")
        return ranks_of(group, size)

    def adopt(self, key: str, value: object, declared: Ranks | None) -> None:
        pass

    def release(self, value: object) -> None:
        pass

    def is_state(self, value: object) -> bool:
        return is_stateful(value)

    def pin(self, value: object) -> Callable[[], object] | None:
        return None

    def holders(self, value: object) -> None:
        return None

    def is_undeclared_model(self, value: object) -> bool:
        return is_stateful(value)

    def is_partitioned(self, value: object) -> bool:
        return False

    def take_unfrozen(self) -> bool:
        return False

    def optimizer_communicates(self) -> bool:
        return False

    def layout(self, value: object) -> str:
        return ""

    def reshard(self, value: Any, whole: Any, export: Mapping[str, Any]) -> object:
        return whole

    def read(self, value: Any) -> object:
        return value.state_dict()

    def write(self, value: Any, state: Packed) -> None:
        value.load_state_dict(unpack(state, self))

    def allocate(self, size: int) -> Raw:
        return new_buffer(size)

    def weights(self, value: object) -> set[int]:
        return set()

    def frozen(self, value: object) -> dict[int, Hashable]:
        return {}

    def loads_as_given(self, value: object) -> bool:
        return False

    def export(self, value: Any) -> dict[str, Any]:
        return {}

    def fill(self, target: object, source: object, nested: bool) -> object | None:
        return None

    def begin_reading(self, reading: Reading) -> None:
        pass

    def end_reading(self) -> None:
        pass

    def expect(self, values: Sequence[object], to_inspect: bool = False) -> None:
        pass

    def take_missed_write(self) -> bool:
        return False

    def inspect(self, value: object) -> tuple[bool, float | None] | None:
        return None

    def version(self, value: object) -> object:
        return None

    def save(self, local_state: LocalState) -> None:
        pass

    def load(self, local_state: LocalState) -> None:
        pass

    def before_save(self) -> None:
        pass

    def note_loop_start(self, loop: int | None) -> None:
        pass

    def note_step(self, updated: bool) -> None:
        pass

    def warnings(self) -> Iterable[str]:
        return ()

    def note_step_start(self) -> None:
        pass

    def abandon_step(self) -> None:
        pass

    def resume(self, in_place: bool) -> None:
        pass

    def finish_resuming(self, with_peers: bool) -> None:
        pass

    def after_seeking(self, local_state: LocalState) -> None:
        pass

    def unhook(self) -> None:
        pass

    def close(self) -> None:
        pass


class WithoutSubGroups:
    """For a framework in which the script makes no groups, and calls no collectives that can be seen."""

    def prepare(self) -> None:
        pass

    def guarding_rank(self, await_rank: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def describe_sub_groups(self) -> list[int]:
        return []

    def join_sub_groups(self, descriptions: Sequence[list[int]]) -> bool:
        return True

    def intercepting(self, handler: CollectiveHandler) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def without_peers(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class NoGroup(WithoutSubGroups):
    """rankguard's own connections are all that such a job has."""

    device = None
    rejoins = True
    outlives_generation = True
    aborts_silently = False
    cannot_be_aborted = False

    def join(self, rendezvous: GroupRendezvous | None) -> None:
        if rendezvous is None and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UsageError("with framework='numpy', several ranks need rankguard as their launcher, and no dry run")
        if rendezvous and rendezvous.listener:
            rendezvous.listener.close()

    def abort(self, first: bool) -> None:
        pass

    def disconnect(self) -> None:
        pass

    def leave(self) -> None:
        pass

    def finish_leaving(self) -> None:
        pass

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        return [list(numbers)]

    def collectives(self) -> tuple[int, int]:
        return 0, 0

    def synchronize(self) -> None:
        pass

    def synchronize_all(self) -> None:
        pass

    def drain(self) -> None:
        pass

    def note_writes(self) -> None:
        pass

    def passing_stuck_work(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def obstacle_to_staying(self) -> None:
        return None

    def device_link(self) -> None:
        return None

    def silent_failure(self) -> None:
        return None

    def is_broken(self) -> bool:
        return False

    def waits_for_peers(self, frame: FrameType) -> bool:
        return False

    def awaited(self, frame: FrameType, since: int) -> int:
        return 0


class NoFramework:
    name = "numpy"

    def __init__(self, backend: str | None) -> None:
        if backend is not None:
            raise UsageError("backend= is for torch")
        self.group: ProcessGroups = NoGroup()

    def enter(self) -> Objects:
        return PlainObjects()

    def inspector(self, objects: Objects) -> Inspector:
        return Inspector()

    def global_generators(self) -> dict[str, Rng]:
        return {}

    def generator(self, value: object) -> Rng | None:
        return standard_generator(value)

    def iterators(self, generators: RngSet) -> None:
        return None

    def resumable(self, loader: object, key: str, generators: RngSet, named: Mapping[str, object]) -> None:
        return None
