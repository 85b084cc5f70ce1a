"""Xids, the errors that NVIDIA's driver reports by number, and what to do about each."""

import enum
from typing import NamedTuple


class XidAction(enum.Enum):
    NOTHING = enum.auto()  # it follows every kill, ours too
    REPORT = enum.auto()
    RESTART = enum.auto()  # the process on that GPU
    RESTART_ONCE = enum.auto()  # NVML does not say whether the error was fatal, so a second one counts as that
    LEAVE = enum.auto()  # the GPU needs a reset or more, which is not ours to do


class Xid(NamedTuple):
    meaning: str
    action: XidAction


_UNKNOWN = Xid("see NVIDIA's Xid catalogue", XidAction.REPORT)

XIDS = {
    8: Xid("the GPU stopped processing", XidAction.RESTART),
    13: Xid("an exception in the graphics engine", XidAction.RESTART),
    31: Xid("a page fault in GPU memory", XidAction.RESTART),
    32: Xid("a corrupt command stream", XidAction.RESTART),
    43: Xid("an application faulted, and was stopped", XidAction.REPORT),
    45: Xid("a clean-up after a kill or an earlier error", XidAction.NOTHING),
    48: Xid("a double-bit ECC error", XidAction.LEAVE),
    61: Xid("a micro-controller's warning", XidAction.LEAVE),
    62: Xid("a micro-controller halted", XidAction.LEAVE),
    63: Xid("a memory row is marked for remapping", XidAction.REPORT),
    64: Xid("a memory row could not be remapped", XidAction.LEAVE),
    79: Xid("the GPU has fallen off the bus", XidAction.LEAVE),
    92: Xid("a high rate of corrected memory errors", XidAction.REPORT),
    94: Xid("a contained memory error", XidAction.RESTART),
    95: Xid("an uncontained memory error", XidAction.LEAVE),
    109: Xid("a context switch timed out", XidAction.LEAVE),
    119: Xid("the GSP firmware timed out", XidAction.LEAVE),
    120: Xid("an error in the GSP firmware", XidAction.LEAVE),
    140: Xid("an unrecovered ECC error", XidAction.LEAVE),
    143: Xid("the GPU could not be initialised", XidAction.LEAVE),
    154: Xid("the driver asks for another recovery action", XidAction.REPORT),
    158: Xid("a fatal timeout", XidAction.LEAVE),
    **dict.fromkeys((74, *range(144, 151)), Xid("an NVLink error", XidAction.RESTART_ONCE)),
    **dict.fromkeys((171, 172), Xid("where a double-bit ECC error lay", XidAction.REPORT)),
}


def look_up(number: int) -> Xid:
    return XIDS.get(number, _UNKNOWN)
