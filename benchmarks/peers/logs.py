"""What a job has left in its folder."""

import json

from contenders import RANKS, STRUCK_STEP


def steps_of(folder, rank):
    """Each step that the rank has finished, and when."""
    path = folder / f"steps_{rank}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def downtimes(folder, ranks=RANKS, struck_step=STRUCK_STEP):
    """For each rank, from the fault until it had finished the struck step, or a later one if it never ran that."""
    struck = float((folder / "struck").read_text())
    return [
        min(time for step, time in steps_of(folder, rank) if step >= struck_step and time > struck) - struck
        for rank in range(ranks)
    ]


def events_of(folder, name):
    """rankguard's."""
    lines = (folder / "rankguard_logs" / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == name]
