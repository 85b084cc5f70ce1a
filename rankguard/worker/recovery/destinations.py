"""Where on its device a rank receives each buffer, so that the device need not hold the state twice."""

from collections.abc import Mapping

from rankguard.state.format.device_buffer import address_of
from rankguard.state.format.tree import Raw, hash_of
from rankguard.state.memory.copies import StateCopy
from rankguard.worker.frameworks.interface import DeviceLink
from rankguard.worker.protected.items import Protected
from rankguard.worker.protected.restore import weights_for

BufferId = tuple[str, int]  # an item's key, and an index among its buffers
Sizes = Mapping[int, int]  # of an item's buffers, by index


class Destinations:
    """A weight goes straight into its tensor, and an optimizer's state into memory that the optimizer then keeps.

    Any other item's load may copy what it is given, so that item comes this way only if the device has the room.
    """

    def __init__(self, link: DeviceLink, protected: Protected, copy: StateCopy, lacking: Mapping[str, Sizes]) -> None:
        self.chosen: dict[BufferId, Raw] = {}
        self.to_fill: dict[
            BufferId, Raw
        ] = {}  # the others are frozen and right already, or are filled under another name
        self._link = link
        self._copy = copy
        self._hashes = {  # of what each address holds or is to hold
            address_of(packed.buffers[index]): packed.hashes[index]
            for packed in (copy.items.values() if lacking else ())
            for index in packed.large()
        }
        keys = [key for key in lacking if key in protected.items]
        optimizers = [key for key in keys if hasattr(protected.items[key].value, "param_groups")]
        left = {
            key: self._reuse(key, lacking[key], weights_for(protected, key, copy.items[key]))
            for key in keys
            if key not in optimizers
        }
        for key in optimizers:
            self._allocate(key, self._reuse(key, lacking[key], self._old_state(protected, key, lacking[key])))
        for key, sizes in left.items():
            if sizes and 2 * sum(sizes.values()) <= link.free_bytes():
                self._allocate(key, sizes)

    def _old_state(self, protected: Protected, key: str, sizes: Sizes) -> dict[int, Raw]:
        """An optimizer that has trained has tensors for it already, which the load would drop."""
        old = protected.items[key].read(protected.objects).buffers
        if len(old) != len(self._copy.items[key].buffers):
            return {}
        return {index: old[index] for index, size in sizes.items() if len(old[index]) == size}

    def _reuse(self, key: str, sizes: Sizes, tensors: Mapping[int, Raw]) -> dict[int, int]:
        """Returns the buffers that need new memory. One whose tensor is on another device is left to the host's way."""
        packed = self._copy.items[key]
        left = {}
        for index, size in sizes.items():
            own = tensors.get(index)
            digest = packed.hashes[index]
            if own is None or self._hashes.get(address_of(own), digest) != digest:
                left[index] = size
            elif self._link.holds(own):
                self.chosen[key, index] = own
                is_known = address_of(own) in self._hashes
                if not (is_known or (index in packed.recalled and hash_of(own) == digest)):
                    self.to_fill[key, index] = own
                self._hashes[address_of(own)] = digest
        return left

    def _allocate(self, key: str, sizes: Sizes) -> None:
        for index, size in sizes.items():
            buffer = self._link.allocate(size)
            self.chosen[key, index] = buffer
            self.to_fill[key, index] = buffer
