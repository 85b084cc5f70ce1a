"""The port at which a script that forms its own group finds its store."""

import socket

from rankguard.proto.addresses import family_of


class StorePort:
    """Other hosts learn it before it is used, so it is kept bound until then."""

    def __init__(self, address: str, chosen: int) -> None:
        self.number = chosen
        self._address, self._chosen = address, chosen
        self._parent: socket.socket | None = None
        self.renew()

    def release(self) -> None:
        if self._parent:
            self._parent.close()

    def renew(self) -> None:
        """A restart takes another, unless the user chose it: a rank of the last attempt may still be calling."""
        if not self._chosen:
            parent = socket.socket(family_of(self._address))
            parent.bind((self._address, 0))
            self.release()
            self._parent, self.number = parent, parent.getsockname()[1]
