"""Prints docs/state-machines.md, drawn from the two tables of transitions. `make docs` runs it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum

from rankguard.supervisor.job import state_machine
from rankguard.worker import phases

MOST_ARROWS = 3  # a trigger that leads from more states to one is listed, since its arrows would hide the others

PAGE = """\
# State machines

`make docs` draws this page from the code's tables. A transition that is not in its table is an error.
[The architecture](architecture.md) explains a step and a recovery in words.

## The job, in the controller

The table is in `rankguard/supervisor/job/state_machine.py`.

{job}

## A rank, in its worker

The table is in `rankguard/worker/phases.py`.

{rank}
"""


def names(members: Iterable[Enum]) -> str:
    return ", ".join(f"`{member.name}`" for member in members)


def meanings(heading: str, members: Iterable[Enum]) -> str:
    rows = [f"| `{member.name}` | {member.value} |" for member in members]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])


def describe(heading: str, initial: Enum, transitions: Mapping[tuple[Enum, Enum], Enum]) -> str:
    states = type(initial)
    sources_of = defaultdict(list)
    for (source, trigger), target in transitions.items():
        sources_of[trigger, target].append(source)

    diagram = ["```mermaid", "stateDiagram-v2", f"    [*] --> {initial.name}"]
    listed = ["These transitions start from many states, so the diagram draws each from one box.", ""]
    listed += ["| Trigger | From | To |", "|---|---|---|"]
    for (trigger, target), sources in sources_of.items():
        if len(sources) <= MOST_ARROWS:
            diagram += [f"    {source.name} --> {target.name}: {trigger.name}" for source in sources]
            continue
        box = f"{trigger.name}_sources"
        diagram += [f'    state "{len(sources)} states" as {box}', f"    {box} --> {target.name}: {trigger.name}"]
        others = [state for state in states if state not in sources]
        origin = f"All but {names(others)}" if len(others) < len(sources) else names(sources)
        listed.append(f"| `{trigger.name}` | {origin} | `{target.name}` |")
    diagram.append("```")

    triggers = dict.fromkeys(trigger for _, trigger in transitions)
    parts = ["\n".join(diagram), "\n".join(listed), meanings(heading, states), meanings("Trigger", triggers)]
    return "\n\n".join(parts)


def page() -> str:
    job = describe("State", state_machine.INITIAL, state_machine.TRANSITIONS)
    rank = describe("Phase", phases.INITIAL, phases.TRANSITIONS)
    return PAGE.format(job=job, rank=rank)


if __name__ == "__main__":
    print(page(), end="")
