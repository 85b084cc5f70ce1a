"""Several entries as one."""

import struct

from rankguard.state.format.local_state import LocalState

_SIZES = struct.Struct("<HI")


def join_entries(entries: LocalState) -> bytes:
    parts = []
    for name, data in entries.items():
        encoded = name.encode()
        parts += [_SIZES.pack(len(encoded), len(data)), encoded, data]
    return b"".join(parts)


def split_entries(joined: bytes) -> LocalState:
    entries = {}
    offset = 0
    while offset < len(joined):
        name_size, data_size = _SIZES.unpack_from(joined, offset)
        name_at = offset + _SIZES.size
        data_at = name_at + name_size
        offset = data_at + data_size
        entries[joined[name_at:data_at].decode()] = joined[data_at:offset]
    return entries
