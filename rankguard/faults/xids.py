"""The errors that NVIDIA's driver reports by number, and what each calls for."""

import enum
from typing import NamedTuple


class Action(enum.Enum):
    NOTHING = enum.auto()  # it follows every kill, ours too
    REPORT = enum.auto()
    RESTART = enum.auto()  # the process on that GPU
    RESTART_ONCE = enum.auto()  # NVML does not say whether the error was fatal, so a second one counts as that
    LEAVE = enum.auto()  # the GPU needs a reset or more, which is not ours to do


class Xid(NamedTuple):
    meaning: str
    action: Action


_UNKNOWN = Xid("see NVIDIA's Xid catalogue", Action.REPORT)

XIDS = {
    8: Xid("the GPU stopped processing", Action.RESTART),
    13: Xid("an exception in the graphics engine", Action.RESTART),
    31: Xid("a page fault in GPU memory", Action.RESTART),
    32: Xid("a corrupt command stream", Action.RESTART),
    43: Xid("an application faulted, and was stopped", Action.REPORT),
    45: Xid("a clean-up after a kill or an earlier error", Action.NOTHING),
    48: Xid("a double-bit ECC error", Action.LEAVE),
    61: Xid("a micro-controller's warning", Action.LEAVE),
    62: Xid("a micro-controller halted", Action.LEAVE),
    63: Xid("a memory row is marked for remapping", Action.REPORT),
    64: Xid("a memory row could not be remapped", Action.LEAVE),
    79: Xid("the GPU has fallen off the bus", Action.LEAVE),
    92: Xid("a high rate of corrected memory errors", Action.REPORT),
    94: Xid("a contained memory error", Action.RESTART),
    95: Xid("an uncontained memory error", Action.LEAVE),
    109: Xid("a context switch timed out", Action.LEAVE),
    119: Xid("the GSP firmware timed out", Action.LEAVE),
    120: Xid("an error in the GSP firmware", Action.LEAVE),
    140: Xid("an unrecovered ECC error", Action.LEAVE),
    143: Xid("the GPU could not be initialised", Action.LEAVE),
    154: Xid("the driver asks for another recovery action", Action.REPORT),
    158: Xid("a fatal timeout", Action.LEAVE),
    **dict.fromkeys((74, *range(144, 151)), Xid("an NVLink error", Action.RESTART_ONCE)),
    **dict.fromkeys((171, 172), Xid("where a double-bit ECC error lay", Action.REPORT)),
}


def look_up(number: int) -> Xid:
    return XIDS.get(number, _UNKNOWN)
