"""All that the worker needs from a framework. `loading` chooses the adapter that provides it."""

import contextlib
import enum
import socket
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, Protocol

from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import LocalState, LocalStateOwner
from rankguard.state.format.shards import Ranks
from rankguard.state.format.tree import ArrayCodec, Packed, Raw
from rankguard.worker.comm.exchange import Exchange
from rankguard.worker.frameworks.inspection import Inspector
from rankguard.worker.local_state.loader_iterator import LoaderIterator
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.rng import Rng, RngSet

FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX", "numpy": "numpy"}
FIXED_LAYOUT = "fixed "  # opens the layout of an item whose pieces cannot be put together


@dataclass(frozen=True)
class GroupRendezvous:
    """Where the ranks of one generation meet to form their process groups."""

    address: str
    port: int
    listener: socket.socket | None  # on the rank that hosts the store
    own_address: str
    log_folder: str  # empty if no logs are kept
    exchange: Exchange  # over rankguard's own connections, which are up by now
    ask_agent: Callable[[pb.CoordinatorRequest], pb.Endpoint]
    advise: Callable[[str], None]


class Effect(enum.Enum):
    """What a collective does to this rank's arrays."""

    NONE = enum.auto()
    WRITES = enum.auto()
    OFTEN_UNCHANGED = enum.auto()  # it writes, but often the values that are there
    UNRECORDABLE = enum.auto()  # it writes, but cannot be waited for or read at once


class Collective(Protocol):
    """One call. A handler either runs it or skips it."""

    name: str
    effect: Effect

    def run(self) -> None: ...

    def wait(self) -> None: ...

    def skip(self) -> None: ...

    def sizes(self) -> list[int]:
        """The bytes of each array that it writes."""

    def read(self) -> list[Raw]:
        """They may be DeviceBuffers."""

    def write(self, index: int, data: Raw) -> None: ...

    def guess(self) -> bool:
        """Writes the results that it is likely to have on any rank. False if nothing is known of those."""


CollectiveHandler = Callable[[Collective], None]


class Message(NamedTuple):
    peer: int
    sends: bool  # else it receives
    buffer: Raw  # or a DeviceBuffer


class DeviceLink(Protocol):
    """The world group, as a way from one rank's device to another's."""

    device_type: str

    def holds(self, buffer: Raw) -> bool:
        """Whether it lies on the group's device."""

    def allocate(self, size: int) -> Raw:
        """Memory there, which the last `write` of it may give to an array."""

    def free_bytes(self) -> int: ...

    def move(self, messages: Sequence[Message]) -> None:
        """All at once, from any thread, and waits for them. It receives only into what it holds."""


class ProcessGroups(Protocol):
    """The job's process groups."""

    aborts_silently: bool  # a peer's abort may leave garbage in this rank's results, and no error
    rejoins: bool  # whether a process can go on into the next generation; if not, a stop replaces it
    outlives_generation: bool  # whether the script's groups and arrays can too, so that it may stay in its loop

    @property
    def device(self) -> Any: ...

    @property
    def cannot_be_aborted(self) -> bool:
        """Whether the main thread is in a wait that no abort will end."""

    def prepare(self) -> None:
        """Under `rankguard run`, before all else. The process has no peers yet, and may have no rank."""

    def guarding_rank(self, await_rank: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """In the block, code that asks a group for its rank first calls that function."""

    def join(self, rendezvous: GroupRendezvous | None) -> None:
        """Connects the world group. With no rendezvous, as the framework would without rankguard."""

    def device_link(self) -> DeviceLink | None:
        """None if a repair goes through host memory. All ranks answer alike."""

    def describe_sub_groups(self) -> list[int]: ...

    def join_sub_groups(self, descriptions: Sequence[list[int]]) -> bool:
        """Connects the groups that the script has made. False if they are not the same on all ranks."""

    def intercepting(self, handler: CollectiveHandler) -> contextlib.AbstractContextManager[None]:
        """In the block, the handler gets every collective."""

    def without_peers(self) -> contextlib.AbstractContextManager[None]:
        """In the block, making a group needs no peer, and collectives are to get recorded results."""

    def abort(self, first: bool) -> None:
        """Makes every collective fail. The monitor thread calls it again and again until the group is left."""

    def disconnect(self) -> None:
        """Ends the generation's connections and threads."""

    def obstacle_to_staying(self) -> str | None:
        """After that: why the script's objects cannot go on in the next generation, if they cannot."""

    def leave(self) -> None:
        """Frees what the function has made, since it is to be entered again."""

    def finish_leaving(self) -> None:
        """Frees what the copies of state have viewed until now. Aborts go on until it returns."""

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's 64-bit numbers, by rank, over the world group. Only an unsupervised job votes so."""

    def collectives(self) -> tuple[int, int]:
        """How many the script has begun in this generation: on the world group, and on all groups."""

    def synchronize(self) -> None:
        """Waits for what this thread has queued on the device, and raises the errors of that work."""

    def synchronize_all(self) -> None:
        """The same for the script's other streams too, before its state is read. A step has no such wait."""

    def drain(self) -> None:
        """After an abort: waits for that and for the device, maybe for good. Raises only if that is not usable."""

    def note_writes(self) -> None:
        """The work that is queued on the device so far has written state, or copies of it. This does not wait."""

    def passing_stuck_work(self) -> contextlib.AbstractContextManager[None]:
        """In the block, this thread's reads of the device wait for that work, and for none that has followed it."""

    def silent_failure(self) -> str | None:
        """A failed collective that the main thread waits on, and will get no exception for."""

    def is_broken(self) -> bool:
        """Whether a link is known to have failed, which may have caused any error of this rank."""

    def waits_for_peers(self, frame: FrameType) -> bool:
        """Whether a thread whose innermost frame this is may be in a collective."""

    def awaited(self, frame: FrameType, since: int) -> int:
        """0 unless the rank waits in a collective. Else its number, counted from `since`, or 1 if none are counted.

        IN_UNCOUNTED_WAIT if it waits for its device, and has begun none on the world group.
        """


class Reading(NamedTuple):
    """A stretch of a step in which rankguard reads state, and the script does not run."""

    place: Hashable  # the same in each step
    is_exact: bool = False  # else bytes on a device may be assumed to be as they were, and be verified later
    follows_update: bool = False  # shared items are expected to have changed
    is_provisional: bool = False  # rank-local state is read again before it is saved


class Objects(ArrayCodec, LocalStateOwner, Protocol):
    """The framework's objects in one attempt. As a LocalStateOwner, their rank-local state."""

    warmup_steps: int  # how many of a loop's first steps may be slow
    runs_ahead: bool  # whether an update may be committed while the device still works on it

    def ranks_in(self, group: object) -> Ranks:
        """Of what the script gave to `per_group`."""

    def adopt(self, key: str, value: object, declared: Ranks | None) -> None:
        """Takes note of a protected item. Raises Unpackable if it cannot be protected."""

    def release(self, value: object) -> None:
        """It is no longer an item."""

    def is_state(self, value: object) -> bool:
        """Whether an item is such as a model or an optimizer, which must stay finite and equal on its replicas."""

    def pin(self, value: object) -> Callable[[], object] | None:
        """Gives an item back as it is now, whatever is done to it meanwhile. None if that would take a copy."""

    def holders(self, value: object) -> Ranks | None:
        """The ranks that hold an object together, if its wrappers, meshes or parameters say so."""

    def is_undeclared_model(self, value: object) -> bool:
        """Whether it is a model that nothing is known to keep equal among the ranks."""

    def is_partitioned(self, value: object) -> bool:
        """Whether each rank of the job has other entries of the dicts in its state."""

    def take_unfrozen(self) -> bool:
        """Whether a parameter has begun to train since the last call."""

    def optimizer_communicates(self) -> bool:
        """Whether a protected optimizer runs collectives in its step, as ZeRO does."""

    def layout(self, value: object) -> str:
        """Changes if the item is wrapped or sharded in another way."""

    def reshard(self, value: Any, whole: Any, export: Mapping[str, Any]) -> object:
        """What `read` would give, cut from a tree of SavedArrays. Raises CheckpointError if that does not fit."""

    def read(self, value: Any) -> object:
        """The state of an object that has `state_dict` or is one of NNX, less what is rank-local."""

    def write(self, value: Any, state: Packed) -> None:
        """Loads what `read` gave into the object. This is how a model or an optimizer gets its state back."""

    def allocate(self, size: int) -> Raw:
        """Host memory for a buffer, which the last `write` of it may give to an array."""

    def weights(self, value: object) -> Container[int]:
        """The addresses of the large arrays that `write` fills in place."""

    def frozen(self, value: object) -> Mapping[int, Hashable]:
        """For those of them that do not train, by address: something cheap that shows nearly all of their changes."""

    def loads_as_given(self, value: object) -> bool:
        """Whether `write` is known to leave the bytes that it is given as they are."""

    def export(self, value: Any) -> dict[str, Any]:
        """For a model, what `rankguard.load` and `rankguard export` need. Checkpoints store it as JSON.

        `keys` has each key of its state dict, as it is without wrappers, and its entry's name if rank-local.
        """

    def fill(self, target: object, source: object, nested: bool) -> object | None:
        """What is to stand in the target's place, which may be itself. None leaves the matter to the caller."""

    @property
    def reads_device(self) -> bool:
        """Whether any state was found on a device. Until then, readings are of no use."""

    def begin_reading(self, reading: Reading) -> None: ...

    def end_reading(self) -> None:
        """It may be called with no reading begun."""

    def expect(self, values: Sequence[object], to_inspect: bool = False) -> None:
        """This reading is going to read the arrays in them, so all can leave their device in one copy."""

    def take_missed_write(self) -> bool:
        """Whether a reading since the last call has assumed wrongly. Outside a reading it may wait for the device."""

    def inspect(self, value: object) -> tuple[bool, float | None] | None:
        """Whether an array is finite, and its value if it has only one. None for another's type."""

    def version(self, value: object) -> object:
        """Something cheap that changes when an optimizer or a schedule steps."""

    def before_save(self) -> None:
        """All ranks come here before they save their state at a vote or a commit, so it may communicate."""

    def note_loop_start(self, loop: int | None) -> None:
        """The set-up of all that is protected ends here. With None, loops are left out and never started."""

    def note_step(self, updated: bool) -> None:
        """A step has run its update, or was skipped."""

    def warnings(self) -> Iterable[str]:
        """About edits on resuming, and about what could not come back."""

    def note_step_start(self) -> None:
        """Or that of any other work that a fault has done again."""

    def abandon_step(self) -> None:
        """Drops what a broken step has left in objects that are to go on. Raises CannotStay."""

    def resume(self, in_place: bool) -> None:
        """Brings wrappers to the point where those of an unbroken run would be, by the state last loaded.

        `in_place` says that they have trained in this process. It needs no peer.
        """

    def finish_resuming(self, with_peers: bool) -> None:
        """All ranks come here, with their groups connected. `with_peers` says that all have set up together."""

    def after_seeking(self, local_state: LocalState) -> None:
        """Loaders and iterators have found their positions. Puts back what opening them has changed."""

    def unhook(self) -> None:
        """Stops watching the script."""

    def close(self) -> None:
        """Unhooks, and drops gradients and whatever else the broken step left on objects that live on."""


class HostArrayCodec(ArrayCodec, Protocol):
    """Makes the arrays of a checkpoint on the CPU, with no job."""

    def from_entry(self, entry: bytes, share: bool = False) -> object: ...


class LoaderIterators(Protocol):
    """Until it is closed, `iter(loader)` gives a LoaderIterator."""

    def keeps_state(self, value: object) -> bool:
        """Whether it is a loader whose next epoch depends on its last."""

    def latest(self, loader: Any) -> ResumableLoader | None:
        """Of such a loader: its last epoch, if the script has opened one."""

    def position_before_workers(self, loader: Any) -> bytes:
        """Of a loader whose persistent workers have yet to start, and empty for any other that keeps state."""

    def unopened(self, loader: Any) -> LoaderIterator:
        """One that has yet to go to a position."""

    def unhook(self) -> None:
        """The iterators that are open go on working."""

    def close(self) -> None:
        """Unhooks, and stops the loaders' workers."""


class Framework(Protocol):
    """An adapter. A process has one."""

    name: str
    group: ProcessGroups

    def enter(self) -> Objects:
        """At the start of each attempt."""

    def inspector(self, objects: Any) -> Inspector:
        """For the attempt that `enter` has given these objects."""

    def global_generators(self) -> dict[str, Rng]: ...

    def generator(self, value: object) -> Rng | None:
        """Recognises a generator object: the framework's, numpy's or Python's."""

    def iterators(self, generators: RngSet) -> LoaderIterators | None:
        """Starts to watch the framework's own kind of loader, if it has one. `generators` are the global ones."""

    def resumable(
        self, loader: object, key: str, generators: RngSet, named: Mapping[str, object]
    ) -> ResumableLoader | None:
        """For the framework's own kind of loader. `named` are the generator objects that the script protects."""
