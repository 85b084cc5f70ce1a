"""Runs the scripts in scenarios/ against the controller's core.

Lines that start with `>` are inputs, which player.py defines. The indented lines below each are what the core must
answer. With REWRITE=1 those are written anew. The scripts in scenarios/states/ also show the job's transitions.
"""

import os
from pathlib import Path

import pytest
from supervisor.player import Player

from rankguard.supervisor.job.state_machine import TRANSITIONS

SCENARIOS = sorted(Path(__file__).with_name("scenarios").rglob("*.txt"))


def play(path):
    """The script with the core's answers in place of the expected ones, and the transitions that it has made."""
    player = Player()
    transcript = []
    transitions = set()
    for line in path.read_text().splitlines():
        if not line.startswith("  "):
            transcript.append(line)
        if line.startswith("> "):
            transcript += [f"  {answer}" for answer in player.play(line[2:])]
            transitions.update(player.transitions)
            if path.parent.name == "states" and not line.startswith(("> job ", "> launch ")):
                transcript += [f"  state  {TRANSITIONS[row].name}, after {row[1].name}" for row in player.transitions]
    return transcript, transitions


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path):
    transcript, _ = play(path)
    if os.environ.get("REWRITE"):
        path.write_text("\n".join(transcript) + "\n")
    assert transcript == path.read_text().splitlines()


def test_every_row_of_the_transition_table_is_in_some_scenario():
    unused = set(TRANSITIONS).difference(*(play(path)[1] for path in SCENARIOS))
    assert sorted(f"{trigger.name} in {state.name}" for state, trigger in unused) == []
