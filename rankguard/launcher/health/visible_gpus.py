"""Which of a host's GPUs a job uses, by CUDA's reading of CUDA_VISIBLE_DEVICES."""

import re
from collections.abc import Sequence

VARIABLE = "CUDA_VISIBLE_DEVICES"
_INDEX = re.compile(r"\+?([0-9]{1,9})")  # CUDA passes over whatever follows the digits


def entries(listed: str) -> list[str]:
    """Indices, and UUIDs or their beginnings. CUDA stops at the first entry that is neither, such as -1."""
    found = []
    for entry in map(str.strip, listed.split(",")):
        if index := _INDEX.match(entry):
            found.append(str(int(index[1])))
        elif entry.startswith(("GPU-", "MIG-")):
            found.append(entry)
        else:
            break
    return found if len(set(found)) == len(found) else []  # a repeat hides all


def choose(named: Sequence[str], uuids: Sequence[str]) -> list[int]:
    """The entries' places among `uuids`, up to the first entry that does not name exactly one GPU."""
    places = []
    for entry in named:
        fitting = [place for place, uuid in enumerate(uuids) if entry == str(place) or uuid.startswith(entry)]
        if len(fitting) != 1:
            break
        places += fitting
    return places


def local_ranks_on(position: int, gpus: int, ranks: int) -> range:
    """Local rank N has the Nth GPU, and ranks share if there are too few. A host's only rank may use all."""
    return range(1) if ranks == 1 else range(position, ranks, gpus)
