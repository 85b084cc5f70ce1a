"""Which rank each JAX process is. On TPUs the slice gives out the process indices, whatever id a process joins with."""

from collections.abc import Sequence

_ranks: dict[int, int] = {}  # by process index, where the two differ


def learn(indices: Sequence[int]) -> None:
    """`indices` are by rank."""
    _ranks.clear()
    _ranks.update({index: rank for rank, index in enumerate(indices) if index != rank})


def rank_of(process_index: int) -> int:
    return _ranks.get(process_index, process_index)


def differences() -> list[tuple[int, int]]:
    return sorted(_ranks.items())
