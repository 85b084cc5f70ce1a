"""Serves the saved state in this host's memory to other hosts, and takes in its ward's. `Courier` is the client."""

import asyncio
import contextlib
import hmac
import secrets
import socket

from google.protobuf.message import DecodeError

from rankguard.checkpoint import courier
from rankguard.launcher.lineup import ranks_on
from rankguard.launcher.saving.site import Site
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import family_of

_PROOF_SECONDS = 10.0
_ROSTER_SECONDS = 10.0  # a ward may hear of its new buddy before that does
_MAX_KEY_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
_MAX_STRANGERS = 128  # connections that have yet to prove themselves


class Depot:
    def __init__(self, site: Site, secret: bytes) -> None:
        self.mirrors: dict[int, bytes] = {}  # the rank-local state of the ward's ranks
        self.sketches: dict[bytes, bytes] = {}  # at the job's end: copies with no tensors, by key
        self._site, self._secret = site, secret
        self._loop = asyncio.get_running_loop()
        self._strangers = asyncio.Semaphore(_MAX_STRANGERS)

    def listen(self, address: str) -> int:
        listener = socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)
        listener.setblocking(False)
        self._site.tasks.start(self._accept(listener))
        return int(listener.getsockname()[1])

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                await self._strangers.acquire()
                try:
                    self._site.tasks.start(self._serve((await self._loop.sock_accept(listener))[0]))
                except OSError:  # out of descriptors, for now
                    self._strangers.release()
                    await asyncio.sleep(0.1)

    async def _serve(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError, DecodeError, ValueError):
            try:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
                async with asyncio.timeout(_PROOF_SECONDS):
                    await self._loop.sock_sendall(sock, challenge := secrets.token_bytes(courier.CHALLENGE_BYTES))
                    expected = courier.proof(self._secret, challenge)
                    proven = hmac.compare_digest(await self._read(sock, len(expected)), expected)
            finally:
                self._strangers.release()
            while proven:
                delivers, key_bytes, offset, size = courier.REQUEST.unpack(await self._read(sock, courier.REQUEST.size))
                key = bytes(await self._read(sock, min(key_bytes, _MAX_KEY_BYTES)))
                await (
                    self._take(sock, pb.Parcel.FromString(key), size)
                    if delivers
                    else self._give(sock, key, offset, size)
                )

    async def _give(self, sock: socket.socket, key: bytes, offset: int, size: int) -> None:
        kind, *numbers = key.split()
        data: memoryview | None = None
        if kind == b"image":
            snapshot, image = map(int, numbers)
            region = self._site.shelf.regions_of(snapshot).get(image)  # which keeps it in use
            data = region.view().data if region else None
        elif kind == b"mirror":
            data = memoryview(self.mirrors.get(int(*numbers), b""))
        elif kind == b"sketch":
            await self._site.changes.until(lambda: key in self.sketches)
            data = memoryview(self.sketches[key])
        data = data if data is None else data[offset:][: size if size >= 0 else None]
        await self._loop.sock_sendall(sock, courier.SIZE.pack(-1 if data is None else len(data)))
        if data:
            await self._loop.sock_sendall(sock, data)

    async def _take(self, sock: socket.socket, parcel: pb.Parcel, size: int) -> None:
        site = self._site

        def is_from_ward() -> bool:
            ward = site.lineup.ward
            return ward.agent == parcel.agent and not ward.vacant and parcel.rank in ranks_on(ward)

        async with asyncio.timeout(_ROSTER_SECONDS):
            await site.changes.until(is_from_ward)
        if not site.regions.fits(parcel.rank, size, 1):
            raise ConnectionError
        if not parcel.HasField("snapshot"):
            mirror = bytes(await self._read(sock, size))
            self.mirrors |= {parcel.rank: mirror} if is_from_ward() else {}
        else:
            region = site.regions.take(parcel.rank, size)
            for offset in range(0, size, _CHUNK_BYTES):
                region.write(offset, memoryview(await self._read(sock, min(size - offset, _CHUNK_BYTES))))
                await asyncio.sleep(0)
            if is_from_ward():
                site.shelf.add_for_ward(parcel.snapshot, parcel.rank, region)
        await self._loop.sock_sendall(sock, courier.SIZE.pack(0))

    async def _read(self, sock: socket.socket, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := await self._loop.sock_recv_into(sock, rest)):
                raise ConnectionError
            rest = rest[count:]
        return data
