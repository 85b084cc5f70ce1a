"""The hashes of an item's frozen weights, which only an audit works out again."""

from collections.abc import Hashable, Mapping

from rankguard.state.format.device_buffer import address_of
from rankguard.state.format.tree import Packed

Versions = Mapping[int, Hashable]  # of frozen arrays, by address


class FrozenHashes:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Hashable, int]] = {}  # a version and a hash, by address
        self._changing: set[int] = set()  # addresses of arrays that have changed and kept their version

    def recall(self, packed: Packed, versions: Versions) -> None:
        """Gives `packed` the hashes of the arrays that seem not to have been written to since they were noted."""
        for index, address in _frozen(packed, versions).items():
            version, known = self._known.get(address, (None, 0))
            if version == versions[address] and address not in self._changing:
                packed.hashes[index] = known
                packed.recalled.add(index)

    def note(self, packed: Packed, versions: Versions) -> None:
        for index, address in _frozen(packed, versions).items():
            if index in packed.hashes:
                version, known = self._known.get(address, (None, 0))
                if version == versions[address] and known != packed.hashes[index]:
                    self._changing.add(address)
                self._known[address] = (versions[address], packed.hashes[index])
        self._known = {address: entry for address, entry in self._known.items() if address in versions}


def _frozen(packed: Packed, versions: Versions) -> dict[int, int]:
    """Addresses by index."""
    addresses = ((index, address_of(packed.buffers[index])) for index in packed.large() if versions)
    return {index: address for index, address in addresses if address in versions}
