"""With job.attempt(), healthy ranks stay in their loops, and the job ends in the bits of plain loops."""

from collections import Counter

import pytest
import torch
from launching import JOBS

long = pytest.mark.long
POINTS = ("top", "load", "forward", "backward", "vote", "update", "tail")


@pytest.fixture
def job():
    return JOBS / "in_loop.py"


def at_every_point(kind):
    steps = (0, 1, 8, 11, 15, 18, 22)
    faults = [(kind, index % 4, point, step) for index, (point, step) in enumerate(zip(POINTS, steps, strict=True))]
    return [*faults, (kind, 0, "every", 24), (kind, 1, "log", 30), (kind, 0, "every_update", 32)]


def entered_again(run):
    """The rank of each call of the function that was not its process's first."""
    calls = Counter((entry["rank"], entry["pid"]) for entry in run.traced("entered"))
    return sorted(rank for (rank, _), count in calls.items() for _ in range(count - 1))


def assert_no_step_done_twice(run):
    assert max(Counter((entry["rank"], entry["step"]) for entry in run.traced("update")).values()) == 1
    assert {event["steps_lost"] for event in run.events("recovered")} == {0}


def test_kills(train):
    faults = at_every_point("exit")
    run = train("standard", *faults)
    assert run.blamed() == [("exit", rank) for _, rank, _, _ in faults]
    assert run.started()[4:] == [rank for _, rank, _, _ in faults]
    assert entered_again(run) == [], run.console
    assert run.warnings() == []
    assert_no_step_done_twice(run)


@pytest.mark.parametrize("kind", ["communication", pytest.param("device", marks=long)])
def test_raised_errors(train, kind):
    faults = at_every_point(kind)
    run = train("standard", *faults)
    assert run.blamed() == [(kind, rank) for _, rank, _, _ in faults]
    assert sorted(run.started()) == [0, 1, 2, 3]
    assert entered_again(run) == [], run.console
    assert_no_step_done_twice(run)


LAYOUT_FAULTS = [
    *(("exit", 0, "top", 1), ("communication", 2, "forward", 3), ("user", 1, "backward", 4), ("device", 3, "vote", 5)),
    *(("exit", 1, "backward", 6), ("exit", 1, "update", 7), ("communication", 0, "update", 8), ("exit", 2, "tail", 9)),
]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "hsdp" else [long])
        for name in ("hsdp", "fsdp", "zero", "tensor_parallel", "fsdp_over_tensor_parallel", "experts", "pipeline")
    ],
)
def test_layouts(train, name):
    run = train(name, *LAYOUT_FAULTS, flags=["--snapshot_every=4"])
    assert run.blamed() == [(kind, rank) for kind, rank, _, _ in LAYOUT_FAULTS]
    cannot_stay = "sdp" in name and torch.__version__ < "2.13"
    assert ("cannot reset a sharded model" in run.console) == cannot_stay
    assert bool(entered_again(run)) == cannot_stay, run.console


@long
@pytest.mark.parametrize(
    "name",
    [
        *("unused_parameters", "static_graph", "communication_hook", "awkward_tensors", "carried_gradients"),
        *("collective_in_update", "averaged_buffers", "built_outside", "outer_epoch_loop", "own_collectives"),
        *("workers", "persistent_workers", "stateful_workers", "list_of_batches", "stream_with_state"),
        *("stateful_loader", "replayed_stream", "own_iterators", "adversarial", "accumulation"),
    ],
)
def test_recipes(train, name):
    point = {"own_collectives": "top", "collective_in_update": "update"}.get(name, "vote")
    # A rank cannot stay in the step that starts persistent workers, nor take a generator back past a commit.
    second, late_point = (2, "vote") if name == "own_iterators" else (1, "update")
    faults = [("user", 1, point, 0), ("exit", 0, point, second), ("communication", 2, point, 3), ("exit", 3, point, 4)]
    run = train(name, *faults, ("exit", 1, late_point, 6 if late_point == "vote" else 5), ("device", 0, point, 7))
    assert entered_again(run) == [], run.console


@long
@pytest.mark.ci
def test_ranks_stay_when_they_go_back_to_a_snapshot(train):
    fault = ("result", 2, "vote", 17)
    run = train("standard", fault, fault, flags=["--snapshot_every=7"])
    assert run.recoveries()[1] == ("snapshot", 14)
    assert entered_again(run) == [], run.console
