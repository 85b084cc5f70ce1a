"""Xids, the errors that NVIDIA's driver reports by number, and what to do about each."""

import enum
from typing import NamedTuple


class XidAction(enum.Enum):
    NOTHING = enum.auto()  # it follows every kill, ours too
    REPORT = enum.auto()
    ASK_DRIVER = enum.auto()  # most variants are harmless, and NVML does not name the variant
    RESTART = enum.auto()  # the process on that GPU
    RESTART_ONCE = enum.auto()  # NVML does not say whether it was fatal, so a second one soon after counts as that
    LEAVE = enum.auto()  # the GPU needs a reset or more, which is not ours to do


class Xid(NamedTuple):
    meaning: str
    action: XidAction


_UNKNOWN = Xid("see NVIDIA's Xid catalogue", XidAction.REPORT)
_COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_MEDIA_ENGINES = (60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139)

XIDS = {
    8: Xid("the GPU stopped processing", XidAction.RESTART),
    13: Xid("an exception in the graphics engine", XidAction.RESTART),
    31: Xid("a page fault in GPU memory", XidAction.RESTART),
    43: Xid("an application faulted, and was stopped", XidAction.REPORT),
    45: Xid("a clean-up after a kill or an earlier error", XidAction.NOTHING),
    46: Xid("the GPU timed out", XidAction.LEAVE),
    48: Xid("a double-bit ECC error", XidAction.LEAVE),
    61: Xid("a micro-controller's warning", XidAction.LEAVE),
    62: Xid("a micro-controller halted", XidAction.LEAVE),
    63: Xid("a memory row is marked for remapping", XidAction.REPORT),
    64: Xid("a memory row could not be remapped", XidAction.LEAVE),
    69: Xid("a class error in the graphics engine", XidAction.RESTART),
    74: Xid("an NVLink error", XidAction.RESTART_ONCE),
    79: Xid("the GPU has fallen off the bus", XidAction.LEAVE),
    92: Xid("a high rate of corrected memory errors", XidAction.REPORT),
    94: Xid("a contained memory error", XidAction.RESTART),
    95: Xid("an uncontained memory error", XidAction.LEAVE),
    109: Xid("a context switch timed out", XidAction.LEAVE),
    110: Xid("a security fault", XidAction.LEAVE),
    119: Xid("the GSP firmware timed out", XidAction.LEAVE),
    120: Xid("an error in the GSP firmware", XidAction.LEAVE),
    136: Xid("an NVLink could not be trained", XidAction.LEAVE),
    140: Xid("an unrecovered ECC error", XidAction.LEAVE),
    143: Xid("the GPU could not be initialised", XidAction.LEAVE),
    150: Xid("a fatal error in NVLink's firmware", XidAction.LEAVE),
    151: Xid("a key could not be rotated", XidAction.LEAVE),
    154: Xid("the driver asks for another recovery action", XidAction.ASK_DRIVER),
    155: Xid("an NVLink was taken down", XidAction.LEAVE),
    156: Xid("a part of the GPU was retired", XidAction.LEAVE),
    158: Xid("a fatal timeout", XidAction.LEAVE),
    **dict.fromkeys((11, 25, 32, 80), Xid("a corrupt command stream", XidAction.RESTART)),
    **dict.fromkeys(_COPY_ENGINES, Xid("an error in a copy engine", XidAction.RESTART)),
    **dict.fromkeys(_MEDIA_ENGINES, Xid("an error in a video or image engine", XidAction.RESTART)),
    **dict.fromkeys(range(144, 150), Xid("an NVLink error", XidAction.ASK_DRIVER)),
    **dict.fromkeys((171, 172), Xid("where a double-bit ECC error lay", XidAction.REPORT)),
}


def look_up(number: int) -> Xid:
    return XIDS.get(number, _UNKNOWN)
