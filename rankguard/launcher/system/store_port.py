"""The port at which a script that forms its own group finds its store."""

import socket

from rankguard.proto.addresses import family_of


class StorePort:
    """Other hosts learn it before it is used, so it is kept bound until then."""

    def __init__(self, address: str, chosen: int) -> None:
        self.number = chosen
        self._address, self._chosen = address, chosen
        self._keeper: socket.socket | None = None
        self.renew()

    def release(self) -> None:
        if self._keeper:
            self._keeper.close()

    def renew(self) -> None:
        """A restart takes another, unless the user chose it: a rank of the last attempt may still be calling."""
        if not self._chosen:
            keeper = socket.socket(family_of(self._address))
            keeper.bind((self._address, 0))
            self.release()
            self._keeper, self.number = keeper, keeper.getsockname()[1]
