"""What the controller tells ranks of each other."""

from itertools import accumulate, pairwise

from rankguard.supervisor.cluster.vote_tree import vote_tree


def peer_maps(endpoints, sizes=None):
    """By rank, each with all endpoints. `sizes` has the ranks of each host; without it, one host has them all."""
    maps = []
    for place in vote_tree([range(*ends) for ends in pairwise(accumulate(sizes or [len(endpoints)], initial=0))]):
        for rank, endpoint in enumerate(endpoints):
            place.endpoints[rank].CopyFrom(endpoint)
        maps += [place] * place.size
    return maps
