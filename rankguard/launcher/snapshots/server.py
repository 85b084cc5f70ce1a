"""The server for `SnapshotClient`: it sends saved state to other hosts, and takes in the replicated host's."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable

from google.protobuf.message import DecodeError

from rankguard.launcher.controller.placement import ranks_on
from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import family_of
from rankguard.proto.security.session import Send, Session, Steps
from rankguard.proto.sockets import left_to_fill
from rankguard.state.memory import snapshot_client
from rankguard.state.memory.holdings import NO_SNAPSHOT
from rankguard.state.memory.local_replica import LocalReplica

_HANDSHAKE_SECONDS = 10.0
_MEMBERSHIP_SECONDS = 10.0  # a host may hear of its new buddy before the buddy does
_MAX_KEY_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
_MAX_HANDSHAKES = 128  # connections that have yet to prove themselves


class _Connection:
    def __init__(self, sock: socket.socket, secret: bytes) -> None:
        self._socket = sock
        self._session = Session(secret, accepts=True)

    async def handshake(self) -> None:
        await self._perform(self._session.handshake())

    async def read(self, size: int) -> bytes:
        await self._perform(self._session.receive(data := memoryview(bytearray(size))))
        return data.tobytes()

    async def read_state(self, size: int) -> memoryview:
        await self._perform(self._session.receive_state(data := memoryview(bytearray(size))))
        return data

    async def answer(self, state: memoryview | None) -> None:
        """None is a refusal."""
        await self._perform(self._session.send(snapshot_client.SIZE.pack(-1 if state is None else len(state))))
        if state:
            await self._perform(self._session.send_state(state))

    async def _perform(self, steps: Steps) -> None:
        loop = asyncio.get_running_loop()
        for step in steps:
            if isinstance(step, Send):
                await loop.sock_sendall(self._socket, step.data)
            else:
                view = step.view
                while view:
                    view = left_to_fill(view, await loop.sock_recv_into(self._socket, view))
            await asyncio.sleep(0)  # a socket that is always ready would keep the agent's other tasks waiting


class SnapshotServer:
    def __init__(self, context: SnapshotContext, secret: bytes) -> None:
        self.local_state_replicas: dict[int, LocalReplica] = {}  # of the replicated host's ranks
        self.copy_headers: dict[bytes, bytes] = {}  # at the job's end: copies with no tensors, by key
        self.lineage = b""  # of the job's checkpoints, once this host knows it
        self._locations: dict[int, pb.Endpoint] = {}  # of the rank files that a generation starts from
        self._generation = -1  # that one
        self._context = context
        self._secret = secret
        self._loop = asyncio.get_running_loop()
        self._handshakes = asyncio.Semaphore(_MAX_HANDSHAKES)
        self._transfers: dict[asyncio.Timeout, Callable[[], bool]] = {}  # of rank files, with whether they are wanted
        self._receiving = NO_SNAPSHOT

    def listen(self, address: str) -> int:
        listener = socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)
        listener.setblocking(False)
        self._context.tasks.start(self._accept(listener))
        return int(listener.getsockname()[1])

    def local_state_of(self, rank: int) -> bytes:
        """For `LocalBuffers.take_over`. Empty if this host has no replica of it."""
        return self.local_state_replicas.get(rank, LocalReplica()).export()

    def tell_locations(self, generation: int, saved: pb.SavedSnapshot) -> None:
        """From now on, to the ranks whose own order does not name some rank file."""
        self._locations = {number: place.snapshot_server for number, place in saved.rank_files.items()}
        self._generation = generation
        self._context.changes.notify()

    async def end_stale_transfers(self) -> None:
        """A peer that has gone silent in the middle of one would hold its memory for hours."""
        stale = {limit for limit, is_wanted in self._transfers.items() if not is_wanted()}
        for limit in stale:
            if not limit.expired():
                limit.reschedule(0)
        await self._context.changes.until(lambda: stale.isdisjoint(self._transfers))

    @contextlib.asynccontextmanager
    async def _transfer(self, is_wanted: Callable[[], bool]) -> AsyncIterator[None]:
        """Raises TimeoutError if it is ended as stale."""
        async with asyncio.timeout(None) as limit:
            self._transfers[limit] = is_wanted
            try:
                yield
            finally:
                del self._transfers[limit]
                self._context.changes.notify()

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                await self._handshakes.acquire()
                try:
                    self._context.tasks.start(self._serve((await self._loop.sock_accept(listener))[0]))
                except OSError:  # out of descriptors, for now
                    self._handshakes.release()
                    await asyncio.sleep(0.1)

    async def _serve(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError, DecodeError, ValueError):
            try:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
                connection = _Connection(sock, self._secret)
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    await connection.handshake()
            finally:
                self._handshakes.release()
            while True:
                delivers, key_bytes, offset, size = snapshot_client.REQUEST.unpack(
                    await connection.read(snapshot_client.REQUEST.size)
                )
                key = await connection.read(min(key_bytes, _MAX_KEY_BYTES))
                if delivers:
                    await self._take(connection, pb.BuddyDelivery.FromString(key), size)
                else:
                    await self._give(connection, key, offset, size)

    async def _give(self, connection: _Connection, key: bytes, offset: int, size: int) -> None:
        kind, *numbers = key.split()
        span = slice(offset, offset + size if size >= 0 else None)
        data: memoryview | None = None
        if kind == b"rank_file":
            await self._give_rank_file(connection, span, *map(int, numbers))
            return
        if kind == b"locations":
            data = await self._locations_from(*map(int, numbers))
        elif kind == b"local_state":
            data = memoryview(self.local_state_of(int(*numbers)))
        elif kind == snapshot_client.LINEAGE_KEY:
            data = memoryview(self.lineage)
        elif kind == b"copy_header":
            await self._context.changes.until(lambda: key in self.copy_headers)
            data = memoryview(self.copy_headers[key])
        await connection.answer(None if data is None else data[span])

    async def _give_rank_file(self, connection: _Connection, span: slice, *numbers: int) -> None:
        snapshot, rank_file = numbers
        store = self._context.store
        region = store.regions_of(snapshot).get(rank_file)  # which keeps it in use
        async with self._transfer(lambda: rank_file in store.regions_of(snapshot)):
            await connection.answer(region.view().data[span] if region else None)

    async def _locations_from(self, generation: int, first: int) -> memoryview | None:
        await self._context.changes.until(lambda: self._generation >= generation)
        numbers = self._locations.keys() & set(range(first, first + snapshot_client.LOCATIONS_AT_ONCE))
        places = {number: pb.FileLocation(snapshot_server=self._locations[number]) for number in numbers}
        answer = pb.SavedSnapshot(rank_files=places).SerializeToString()
        return memoryview(answer) if self._generation == generation else None

    async def _take(self, connection: _Connection, delivery: pb.BuddyDelivery, size: int) -> None:
        context = self._context

        def is_replica() -> bool:
            replicated_host = context.placement.replicated_host
            return (
                replicated_host.agent == delivery.agent
                and not replicated_host.vacant
                and delivery.rank in ranks_on(replicated_host)
            )

        async with asyncio.timeout(_MEMBERSHIP_SECONDS):
            await context.changes.until(is_replica)
        held = b""
        if delivery.HasField("snapshot"):
            await self._take_rank_file(connection, delivery, size, is_replica)
        else:
            self._check_memory(delivery.rank, size)
            exported = bytes(await connection.read_state(size))
            if is_replica():
                held = self.local_state_replicas.setdefault(delivery.rank, LocalReplica()).update(exported)
        await connection.answer(memoryview(held))

    async def _take_rank_file(
        self, connection: _Connection, delivery: pb.BuddyDelivery, size: int, is_replica: Callable[[], bool]
    ) -> None:
        context = self._context
        snapshot = delivery.snapshot.id
        self._receiving = snapshot
        context.store.make_room_for_replica(delivery.keep, snapshot)
        async with self._transfer(lambda: is_replica() and self._receiving == snapshot):
            await self.end_stale_transfers()
            self._check_memory(delivery.rank, size)
            region = context.regions.take(delivery.rank, size, snapshot)
            for offset in range(0, size, _CHUNK_BYTES):
                region.write(offset, await connection.read_state(min(size - offset, _CHUNK_BYTES)))
        if is_replica() and self._receiving == snapshot:
            context.store.add_replica(delivery.snapshot, delivery.rank, region)

    def _check_memory(self, rank: int, size: int) -> None:
        if not self._context.regions.fits(rank, size, 1):
            raise ConnectionError
