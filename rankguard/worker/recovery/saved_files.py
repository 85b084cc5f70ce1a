"""Finds the rank files of the snapshot that a generation starts from, each when it is first needed."""

from collections.abc import Callable

from rankguard.proto import control_pb2 as pb
from rankguard.state.format.reader import SavedState
from rankguard.state.format.tensor_file import Bytes
from rankguard.state.format.tree import Raw
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.snapshot_client import (
    LOCATIONS_AT_ONCE,
    RemoteRankFile,
    SnapshotClient,
    locations_key,
    rank_file_key,
)


class SavedFiles:
    def __init__(
        self, saved: pb.SavedSnapshot, generation: int, arena: Arena, client_to: Callable[[pb.Endpoint], SnapshotClient]
    ) -> None:
        self._saved = saved
        self._generation = generation
        self._client_to = client_to
        self._servers = {number: place.snapshot_server for number, place in saved.rank_files.items()}
        self._here: dict[int, Raw] = {
            number: arena.view(place.region, place.size)
            for number, place in saved.rank_files.items()
            if place.HasField("region")
        }

    def state(self) -> SavedState:
        return SavedState(self._saved.snapshot.rank_files, self._open)

    def _open(self, number: int) -> Bytes:
        if number in self._here:
            return self._here[number]
        if number not in self._servers:
            key = locations_key(self._generation, number - number % LOCATIONS_AT_ONCE)
            told = pb.SavedSnapshot.FromString(self._client_to(self._saved.directory).fetch(key).tobytes())
            self._servers |= {other: place.snapshot_server for other, place in told.rank_files.items()}
        return RemoteRankFile(self._client_to(self._servers[number]), rank_file_key(self._saved.snapshot.id, number))
