"""The kinds of fault, and the traits that every kind has.

To add a kind, give it a member and a row here, and give its error texts rows in error_patterns.py. The remedies,
the sentences, the metrics, the report and --inject follow from the row.
"""

import enum
from dataclasses import dataclass

from rankguard.errors import ResultError

IN_ERROR_HANDLER = -1  # as Health.waiting_in, of a rank outside its loop that is in an `except` or `finally` block
IN_UNCOUNTED_WAIT = -2  # as Health.waiting_in, of a rank that waits for its device, but not on the world group


class FaultKind(enum.StrEnum):
    """The values are public: they are stored in events.jsonl, and they label the metrics and the report."""

    EXIT = "exit"
    HANG = "hang"
    DEVICE = "device"
    COMMUNICATION = "communication"
    HOST = "host"
    RESULT = "result"
    MEMORY = "memory"
    USER = "user"
    VERSION = "version"


class OnRepeat(enum.Enum):
    """What the controller does when faults of one kind come back before the job has made progress."""

    RETRY = enum.auto()  # the same remedy, until --max_restarts is used up
    RESTART_ALL = enum.auto()  # on the last try, since the cause may lie in a process that is not blamed
    GIVE_UP = enum.auto()  # when the same error occurs twice in the same place
    ROLL_BACK = enum.auto()  # redo the step, then roll back, then skip the batch


@dataclass(frozen=True, kw_only=True)
class Traits:
    phrase: str  # completes "rank 2 on node0 ..."
    mode: str | None  # the mode that recovery from it needs; a dead process always needs ARF
    on_repeat: OnRepeat
    colour: str  # in the report, as CSS
    shape: str  # in the report, as a CSS clip path
    blamed_on_each_rank: bool = False  # else the same kind on several ranks at once is one fault
    spoils_state: bool = False  # so the rank drops all state that it holds, and is repaired from a peer
    found_by_timeout: bool = False  # so the job has stood still for a while before it is reported
    injected_error: tuple[type[Exception], str] | None = None  # for --inject; error_patterns.py must match it


TRAITS = {
    FaultKind.EXIT: Traits(
        phrase="died",
        mode="ARF",
        on_repeat=OnRepeat.RETRY,
        colour="#e5484d",
        shape="circle(46%)",
        blamed_on_each_rank=True,
    ),
    FaultKind.HANG: Traits(
        phrase="hung",
        mode="ARF",
        on_repeat=OnRepeat.RESTART_ALL,
        colour="#ef8f12",
        shape="inset(8% round 1px)",
        found_by_timeout=True,
    ),
    FaultKind.DEVICE: Traits(
        phrase="had a device error",
        mode="UCE",
        on_repeat=OnRepeat.RESTART_ALL,
        colour="#9a5be0",
        shape="polygon(50% 0, 100% 50%, 50% 100%, 0 50%)",
        blamed_on_each_rank=True,
        spoils_state=True,
        injected_error=(RuntimeError, "UCEError: uncorrectable error in device memory"),
    ),
    FaultKind.COMMUNICATION: Traits(
        phrase="had a communication error",
        mode="HCCE",
        on_repeat=OnRepeat.RESTART_ALL,
        colour="#3b82f0",
        shape="polygon(50% 2%, 100% 92%, 0 92%)",
        injected_error=(RuntimeError, "HCCEError: the link to a peer failed"),
    ),
    FaultKind.HOST: Traits(
        phrase="was lost with its host",
        mode="ARF",
        on_repeat=OnRepeat.RETRY,
        colour="var(--ink)",
        shape="polygon(25% 5%, 75% 5%, 100% 50%, 75% 95%, 25% 95%, 0 50%)",
        blamed_on_each_rank=True,
        found_by_timeout=True,
    ),
    FaultKind.RESULT: Traits(
        phrase="got a bad result",
        mode="TRE",
        on_repeat=OnRepeat.ROLL_BACK,
        colour="#e254ad",
        shape="polygon(0 8%, 100% 8%, 50% 98%)",
        injected_error=(ResultError, "the loss is not plausible"),
    ),
    FaultKind.MEMORY: Traits(
        phrase="ran out of memory",
        mode=None,
        on_repeat=OnRepeat.GIVE_UP,
        colour="#12a5ba",
        shape="polygon(5% 0, 100% 50%, 5% 100%)",
        injected_error=(MemoryError, "cannot allocate memory"),
    ),
    FaultKind.USER: Traits(
        phrase="hit an error in the script",
        mode=None,
        on_repeat=OnRepeat.GIVE_UP,
        colour="#a9794c",
        shape="polygon(95% 0, 95% 100%, 0 50%)",
        injected_error=(RuntimeError, "an error in the script"),
    ),
    FaultKind.VERSION: Traits(
        phrase="cannot be protected under its version of torch",
        mode=None,
        on_repeat=OnRepeat.GIVE_UP,
        colour="#7c8a2e",
        shape="polygon(0 0, 100% 0, 0 100%)",
    ),
}

# An exit and a hang are injected by doing them, and the others by raising their error.
INJECTABLE = (FaultKind.EXIT, *(kind for kind, traits in TRAITS.items() if traits.injected_error), FaultKind.HANG)


def traits_of(kind: str) -> Traits:
    """For a kind as a message carries it."""
    return TRAITS[FaultKind(kind)]
