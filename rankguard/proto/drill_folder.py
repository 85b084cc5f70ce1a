"""The files through which `rankguard drill` gives its workers a plan of faults, and reads back what happened."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

DRILL_VARIABLE = "RANKGUARD_DRILL"  # holds the folder's path


@dataclass(frozen=True)
class PlannedFault:
    """It is injected only after the one before it, so that each has its own line in the log."""

    kind: str
    rank: int
    step: int  # the earliest
    delay: float = 0.0  # from that step's start, for the kinds that can occur at any moment
    stage: str = ""  # if set, it is injected at the end of this stage of the last fault's recovery instead


@dataclass(frozen=True)
class InjectedFault:
    """When a planned fault really occurred."""

    time: float
    step: int
    generation: int  # the last that was training
    moment: str  # the rank's phase, or the stage of a recovery


@dataclass(frozen=True)
class StateDigests:
    """A rank's state after a commit."""

    commit_index: int
    step: int  # how many are done
    time: float
    digests: dict[str, int]  # by item, protected or found
    variables: dict[str, int]  # the rank's own found state, and its loaders; these may depend on a clock
    generators: dict[str, int]  # the global random generators
    replicas: int  # of the array in which a `flip` fault would change a bit


class DrillFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write_plan(self, plan: list[PlannedFault]) -> None:
        self.path.mkdir(parents=True)
        (self.path / "plan.json").write_text(json.dumps(list(map(asdict, plan))))

    def plan(self) -> list[PlannedFault]:
        return [PlannedFault(**fault) for fault in json.loads((self.path / "plan.json").read_text())]

    def record_injection(self, index: int, injected: InjectedFault) -> None:
        draft = self.path / f"injecting_{index}"
        draft.write_text(json.dumps(asdict(injected)))
        draft.rename(self.path / f"injected_{index}.json")

    def injection(self, index: int) -> InjectedFault | None:
        """None until the fault with that index in the plan has been injected."""
        path = self.path / f"injected_{index}.json"
        return InjectedFault(**json.loads(path.read_text())) if path.exists() else None

    def record_state(self, rank: int, state: StateDigests) -> None:
        with (self.path / f"digests_{rank}.jsonl").open("a") as file:
            file.write(f"\n{json.dumps(vars(state))};")  # a kill may leave a line without its end

    def states(self, rank: int) -> Iterator[StateDigests]:
        path = self.path / f"digests_{rank}.jsonl"
        if not path.exists():
            return
        with path.open() as file:
            for line in map(str.rstrip, file):
                if line.endswith("};"):
                    yield StateDigests(**json.loads(line.removesuffix(";")))
