"""The folder through which `rankguard drill` and the workers of its job tell each other what happens."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

DRILL_VARIABLE = "RANKGUARD_DRILL"


@dataclass(frozen=True)
class PlannedFault:
    """It strikes only after the one before it has, so that each has its own line in the log."""

    kind: str
    rank: int
    step: int  # the earliest
    delay: float = 0.0  # from that step's start, for the kinds that can strike at any moment
    stage: str = ""  # if set, it strikes at the end of this stage of the last fault's recovery instead


@dataclass(frozen=True)
class InjectedFault:
    time: float
    step: int
    generation: int  # the last that was at work
    moment: str


@dataclass(frozen=True)
class StateDigests:
    """A rank's state after a commit."""

    commit_index: int
    step: int  # how many are done
    time: float
    digests: dict[str, int]
    generators: dict[str, int]  # the global ones, which count only through what they do to the rest
    replicas: int  # of the array that a flip would strike


class DrillFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write_plan(self, plan: list[PlannedFault]) -> None:
        self.path.mkdir(parents=True)
        (self.path / "plan.json").write_text(json.dumps(list(map(asdict, plan))))

    def plan(self) -> list[PlannedFault]:
        return [PlannedFault(**fault) for fault in json.loads((self.path / "plan.json").read_text())]

    def record_injection(self, index: int, strike: InjectedFault) -> None:
        (draft := self.path / f"striking_{index}").write_text(json.dumps(asdict(strike)))
        draft.rename(self.path / f"struck_{index}.json")

    def injection(self, index: int) -> InjectedFault | None:
        path = self.path / f"struck_{index}.json"
        return InjectedFault(**json.loads(path.read_text())) if path.exists() else None

    def record_state(self, rank: int, reading: StateDigests) -> None:
        with (self.path / f"digests_{rank}.jsonl").open("a") as file:
            file.write(f"\n{json.dumps(vars(reading))};")  # a kill may leave a line without its end

    def states(self, rank: int) -> Iterator[StateDigests]:
        if (path := self.path / f"digests_{rank}.jsonl").exists():
            with path.open() as file:
                whole = (line.rstrip() for line in file if line.rstrip().endswith("};"))
                yield from (StateDigests(**json.loads(line[:-1])) for line in whole)
