"""The refusal of --inject, which the launcher gives if it can tell, and else the controller."""


def cannot_inject(why: str) -> str:
    return (
        f"--inject strikes only in a resilient function's loop over job.steps() or job.batches(), and {why}; "
        "remove the flag, and kill a worker's process to try a fault"
    )
