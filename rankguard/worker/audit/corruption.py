"""Whether a difference between replicas is corruption, or the script's own doing.

A script may let protected state differ between ranks, as with local SGD, or a copy of the best weights that has
batch-norm statistics. A fault affects one replica in one place, and seldom comes back when the steps are redone.
"""

import enum
from dataclasses import dataclass

from rankguard.worker.audit.extent import Extent


class Trust(enum.Enum):
    """How far the script is taken to keep its items equal, at the moment of a comparison."""

    FULL = enum.auto()  # it has kept them equal so far
    NEW = enum.auto()  # the items are new, or the first steps have yet to show what they do
    TRANSIENT = enum.auto()  # it may have changed them on some ranks only, which says nothing about later steps


@dataclass(frozen=True)
class Evidence:
    extent: Extent
    replicas: int
    has_majority: bool
    is_covered: bool = True  # the item is known to be kept equal
    is_object: bool = True
    in_redo: bool = False  # the job has gone back for bad state, and is not past the step at which it found that
    since_recovery: bool = False  # the item differed at the last recovery already
    beside_settings: bool = False  # an object has just come to differ in its settings alone, such as a learning rate


def is_corruption(evidence: Evidence, trust: Trust) -> bool:
    extent = evidence.extent
    is_local = extent in (Extent.BIT, Extent.SPOT)
    if evidence.in_redo:
        return is_local and evidence.is_covered and trust is Trust.FULL
    if not evidence.is_covered:
        return extent is Extent.BIT
    if is_local:
        return True
    if evidence.since_recovery and trust is not Trust.TRANSIENT and extent is not Extent.MOST:
        return True  # the redone step has not made them equal, so some rank has made a change twice, or has missed it
    if trust is not Trust.FULL or extent is Extent.SETTINGS:
        return False
    if evidence.beside_settings:
        return True  # one bad setting moves all weights of its rank, while the optimizer's moments stay equal
    if extent is Extent.SOME:
        return evidence.has_majority or evidence.replicas == 2
    return evidence.has_majority and evidence.is_object
