"""What a job has left in its folder."""

import json

from contenders import FAULT_STEP, RANKS


def steps_of(folder, rank):
    """Each step that the rank has finished, and when."""
    path = folder / f"steps_{rank}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def downtimes(folder, ranks=RANKS, fault_step=FAULT_STEP):
    """For each rank, from the fault until it had finished the interrupted step, or a later one if it never ran that."""
    fault_time = float((folder / "fault_time").read_text())
    return [
        min(time for step, time in steps_of(folder, rank) if step >= fault_step and time > fault_time) - fault_time
        for rank in range(ranks)
    ]
