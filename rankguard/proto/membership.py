"""Reads and updates a Membership, which may list only some of the job's slots."""

from collections.abc import Iterable, Iterator

from rankguard.proto import control_pb2 as pb


def is_whole(membership: pb.Membership) -> bool:
    return len(membership.slots) == membership.slot_count


def with_change(membership: pb.Membership, change: pb.Membership) -> pb.Membership:
    slots = {slot.index: slot for slot in (*membership.slots, *change.slots)}
    return pb.Membership(
        job=membership.job,
        slots=[slots[index] for index in sorted(slots)],
        slot_count=membership.slot_count,
        sizes=membership.sizes,
        log_writers=membership.log_writers,
        oldest_agent=change.oldest_agent,
        one_log_folder=change.one_log_folder,
    )


def size_runs(sizes: Iterable[int]) -> dict[int, int]:
    """As `Membership.sizes` has them."""
    runs = {}
    last = None
    for index, size in enumerate(sizes):
        if size != last:
            runs[index] = size
        last = size
    return runs


def slot_sizes(membership: pb.Membership) -> Iterator[int]:
    size = 0
    for index in range(membership.slot_count):
        size = membership.sizes.get(index, size)
        yield size
