"""The port at which a script that forms its own group finds its store."""

import socket

from rankguard.proto.addresses import family_of


class StorePort:
    """Other hosts learn it before it is used, so it is kept bound until then."""

    def __init__(self, address: str, chosen: int) -> None:
        self.number = chosen
        self._address = address
        self._chosen = chosen
        self._reservation: socket.socket | None = None
        self.renew()

    def release(self) -> None:
        if self._reservation:
            self._reservation.close()

    def renew(self) -> None:
        """A restart takes another, unless the user chose it: a rank of the last attempt may still be calling."""
        if not self._chosen:
            reservation = socket.socket(family_of(self._address))
            reservation.bind((self._address, 0))
            self.release()
            self._reservation = reservation
            self.number = reservation.getsockname()[1]
