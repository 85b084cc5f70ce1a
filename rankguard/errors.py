"""The exceptions that rankguard raises or understands."""


class UsageError(Exception):
    """A command or script uses rankguard in a way that cannot work. It is never retried."""


class CannotRestore(Exception):
    """Some state of the script cannot come back after a fault. `cure` tells the user what to change."""

    def __init__(self, why: str, cure: str) -> None:
        super().__init__(why, cure)
        self.why = why
        self.cure = cure


class CannotStay(Exception):
    """A rank cannot recover in its loop, and enters the function again. The text says why. Scripts never see it."""


class ResultError(Exception):
    """A step gave a bad result. Raise it before `job.update()` to have all ranks redo the step."""


class CheckpointError(Exception):
    """A checkpoint, or a folder of them, cannot be used."""


class Spike(ResultError):
    """A value passed to `job.update()` is far above its recent ones."""


class BadResultOnAllRanks(ResultError):
    """All ranks have the same bad value, so it does not show which of them made it."""


class PeerBadResult(ResultError):
    """Another rank has a bad result, and reports it. The ranks that get this are not blamed."""


class Corruption(ResultError):
    """Replicas differ. With `culprit_unknown`, no majority says which is wrong."""

    def __init__(self, message: str, culprit_unknown: bool) -> None:
        super().__init__(message)
        self.culprit_unknown = culprit_unknown


class PeerFailed(Exception):
    """The function of a `job.broadcast()` has raised on rank 0. The other ranks get this, and are not blamed."""


class PeerConnectionError(Exception):
    """One of rankguard's own connections, to another rank or to another host's agent, has broken."""
