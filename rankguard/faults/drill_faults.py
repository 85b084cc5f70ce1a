"""The faults that `rankguard drill` can inject, and the kind that each should be reported as."""

import enum

from rankguard.faults.kinds import FaultKind


class DrillFault(enum.StrEnum):
    """The values are those of `--kinds`."""

    KILL = "kill"
    SEGFAULT = "segfault"
    FREEZE = "freeze"
    HANG = "hang"
    GIL = "gil"
    DEVICE = "device"
    LINK = "link"
    NAN = "nan"
    FLIP = "flip"


REPORTED_AS: dict[str, FaultKind] = {
    DrillFault.KILL: FaultKind.EXIT,
    DrillFault.SEGFAULT: FaultKind.EXIT,
    DrillFault.FREEZE: FaultKind.HANG,
    DrillFault.HANG: FaultKind.HANG,
    DrillFault.GIL: FaultKind.HANG,
    DrillFault.DEVICE: FaultKind.DEVICE,
    DrillFault.LINK: FaultKind.COMMUNICATION,
    DrillFault.NAN: FaultKind.RESULT,
    DrillFault.FLIP: FaultKind.RESULT,
}
