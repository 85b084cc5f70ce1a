"""The exceptions that rankguard raises or understands."""


class UsageError(Exception):
    """A command or script uses rankguard in a way that cannot work. It is never retried."""


class ResultError(Exception):
    """A step gave a bad result. Raise it before `job.update()` to have all ranks redo the step."""


class PeerError(Exception):
    """rankguard's own connection to another rank broke."""
