"""Makes a saved state from what a broken job's ranks left in the agent's memory."""

from collections.abc import Iterator, Sequence

from rankguard.checkpoint.copies import Handover, holdings
from rankguard.checkpoint.image import Image
from rankguard.checkpoint.slots import Slots
from rankguard.checkpoint.tree import Raw
from rankguard.launcher.local_rank import LocalRank
from rankguard.proto import control_pb2 as pb


def left_by(rank: LocalRank) -> pb.Ready:
    """What a new process of this rank would find."""
    ready = holdings(Handover(rank.handover_fd).get(), Slots(rank.slots_fd))
    ready.stand_in = True
    return ready


def assemble(ranks: Sequence[LocalRank], donor: int, mark: int) -> tuple[int, Iterator[list[Raw]]] | None:
    """The step, and the pieces of each rank's image. None if the donor died before it had handed in its copy."""
    handover = Handover(ranks[donor].handover_fd)
    copy = next((copy for copy in handover.get() if copy.mark == mark), None)
    handover.clear()
    if copy is None:
        return None

    def pieces(rank: LocalRank) -> list[Raw]:
        slots = Slots(rank.slots_fd)
        leaves = copy.own_state(slots) | slots.milestones(copy.loop)
        return Image.of_rank(rank.number, copy.contents(len(ranks)), copy.items, leaves).pieces()

    return copy.step, map(pieces, ranks)
