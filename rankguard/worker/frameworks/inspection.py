"""What the discovery of unnamed state needs to know of a framework's types. The base class knows numpy's."""

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

_HASHED_WHOLE_BYTES = 1 << 16
_SAMPLES = 64

# The indices of the arrays that have changed since the last call, and whether a quick watch could miss such a change.
ArrayWatch = Callable[[], tuple[list[int], bool]]


class Kind(enum.Enum):
    """How a value is watched and restored."""

    PLAIN = enum.auto()  # immutable, so it is stored when a variable gets another
    ARRAY = enum.auto()  # one that can be written in place
    GENERATOR = enum.auto()  # of random numbers
    ITERATOR = enum.auto()
    STATEFUL = enum.auto()  # read and written through its state_dict
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()  # or a set
    TUPLE = enum.auto()
    OBJECT = enum.auto()  # read and written through its attributes
    FUNCTION = enum.auto()  # with what it closes over, or is bound to
    VARIABLES = enum.auto()  # of a frame or a module
    OPAQUE = enum.auto()  # left alone


class Inspector:
    """An attempt has one."""

    def kind_of(self, value: object) -> Kind | None:
        """None unless the framework knows its type. The answer holds for all values of that type."""
        return None

    def fields(self, value: object, attributes: dict[str, Any]) -> dict[str, Any]:
        """Those of an object's attributes that may be state which nothing else keeps."""
        return attributes

    def namespaces(self, value: object) -> list[Mapping[Any, Any]]:
        """The dicts that `fields` reads."""
        return [vars(value)]

    def keeps_state_in_attributes(self, value: object) -> bool:
        """Whether an attribute is assigned whenever its state_dict() changes."""
        return False

    def set_field(self, value: object, name: str, member: object) -> None:
        object.__setattr__(value, name, member)

    def delete_field(self, value: object, name: str) -> None:
        object.__delattr__(value, name)

    def can_make(self, value: object) -> bool:
        """Whether a new object like this one is no more than its fields."""
        return True

    def option_of(self, value: object) -> str | None:
        """What `make` needs besides the class."""
        return None

    def make(self, cls: type, option: Any) -> object:
        """An object with no fields yet."""
        return object.__new__(cls)

    def finish(self, value: object) -> None:
        """Works out what follows from an object's fields, once they are restored."""

    def read_state(self, value: Any) -> Any:
        return value.state_dict()

    def load_state(self, value: Any, state: object) -> None:
        value.load_state_dict(state)

    def note_stateful(self, value: object) -> None:
        """The search has found this object, which has a state_dict."""

    def is_constant(self, value: object) -> bool:
        """Whether it has a `state_dict`, but its methods are known to change nothing."""
        return False

    def is_data_source(self, value: object) -> bool:
        """Whether it is a loader or a dataset, whose arrays are samples and not state."""
        return False

    def is_async_handle(self, value: object) -> bool:
        """Whether it is the handle of a collective, with `wait()` and `is_completed()`."""
        return False

    def replicated_parts(self, value: object) -> list[object]:
        """The parameters of a model or an optimizer that a wrapper or a mesh keeps equal among ranks."""
        return []

    def watch_gradients(self, path: str, value: object) -> None:
        """Has the gradients that outlive a step kept, if the value is an optimizer or a tensor that trains."""

    def covered(self) -> Iterable[object]:
        """The parts of protected items."""
        return ()

    def roots(self) -> dict[str, object]:
        """Objects that the script has handed to the framework, and may keep in no variable."""
        return {}

    # Arrays

    @property
    def batches_reads(self) -> bool:
        """Whether `expect` is of use just now."""
        return False

    @property
    def may_put_off_reads(self) -> bool:
        """Whether there will be another capture before the entries are saved, and reading now would cost a wait."""
        return False

    def expect(self, values: Sequence[object]) -> bool:
        """Their arrays are about to be read. True if they are on a device, which all can then leave in one copy."""
        return False

    def watch(self, arrays: Sequence[Any], thorough: bool) -> ArrayWatch:
        """Large arrays are only sampled, unless it is to be `thorough`."""
        last = [_fingerprint(array, thorough) for array in arrays]

        def changed() -> tuple[list[int], bool]:
            now = [_fingerprint(array, thorough) for array in arrays]
            indices = [index for index, fingerprint in enumerate(now) if fingerprint != last[index]]
            last[:] = now
            return indices, any(arrays[index].nbytes > _HASHED_WHOLE_BYTES for index in indices)

        return changed

    def can_hide_write(self, array: Any) -> bool:
        """Whether only a thorough watch would see each write to it."""
        return bool(array.nbytes > _HASHED_WHOLE_BYTES)

    def is_hidden_write(self, array: Any, mutated: frozenset[str]) -> bool:
        """Whether code that changes the contents of these names, the array's among them, needs a thorough watch."""
        return True

    def address(self, array: Any) -> Hashable:
        """Equal for two arrays that view the same memory in the same way."""
        return array.ctypes.data, array.shape, array.strides

    def role_of(self, array: object) -> str:
        """What an array is besides its values, such as a parameter."""
        return ""

    def with_role(self, array: object, role: str) -> object:
        return array

    def is_trained(self, array: object) -> bool:
        return False

    def reset_array(self, target: Any, source: Any) -> None:
        """As `copy_into`, for an array that may since have been moved or cast."""
        self.copy_into(target, source)

    def is_activation(self, array: object) -> bool:
        """Whether a forward pass has made it."""
        return False

    def copy_into(self, target: Any, source: Any) -> bool:
        """False if it cannot."""
        if not (isinstance(target, np.ndarray) and isinstance(source, np.ndarray) and target.flags.writeable):
            return False
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            return False
        target[...] = source
        return True


def _fingerprint(array: Any, thorough: bool) -> Hashable:
    if array.nbytes > _HASHED_WHOLE_BYTES and not thorough:
        array = array.flat[:: max(1, array.size // _SAMPLES)]
    return array.shape, xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
