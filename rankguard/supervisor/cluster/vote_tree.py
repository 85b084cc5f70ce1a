"""The tree of hosts that carries the ranks' votes."""

import math
from collections.abc import Sequence

from rankguard.proto import control_pb2 as pb

_FAN_OUT = 32


def vote_tree(hosts: Sequence[range]) -> list[pb.PeerMap]:
    """Each host's place in it, given its ranks. A subtree's ranks are consecutive, so its equal votes make one run."""
    world_size = sum(map(len, hosts))
    places = [pb.PeerMap(world_size=world_size, first_rank=ranks.start, size=len(ranks)) for ranks in hosts]
    subtrees = [places]
    while subtrees:
        root, *rest = subtrees.pop()
        size = max(1, math.ceil(len(rest) / _FAN_OUT))
        for start in range(0, len(rest), size):
            rest[start].parent = root.first_rank
            root.children.append(rest[start].first_rank)
            subtrees.append(rest[start : start + size])
    return places
