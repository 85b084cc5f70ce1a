"""Each job gets many faults, and must end in the bits of plain loops under torchrun (see `train`)."""

from collections import Counter

import pytest
from launching import JOBS, on_torch_and_jax, results_in, torchrun

POINTS = ("top", "load", "forward", "backward", "vote", "update", "tail")


def at_every_point(kind):
    """One fault for each part of a step, spread over ranks, epochs and the first two steps."""
    steps = (0, 1, 8, 11, 15, 18, 22)
    faults = [(kind, index % 4, point, step) for index, (point, step) in enumerate(zip(POINTS, steps, strict=True))]
    return [
        *faults,
        (kind, 0, "every", 24),
        (kind, 1, "log", 30),
        (kind, 0, "every_update", 32),
        (kind, 2, "end", None),
    ]


def assert_no_step_done_twice(run):
    """What a fault has cost before the function's first loop is not known, and such a recovery has no step."""
    assert max(Counter((entry["rank"], entry["step"]) for entry in run.traced("update")).values()) == 1
    assert {event["steps_lost"] for event in run.events("recovered") if event["step"] is not None} == {0}


@on_torch_and_jax
def test_no_fault(train):
    run = train("standard")
    events = [event["event"] for event in run.events() if event["event"] not in ("progress", "info")]
    assert events == ["job_started", *["worker_started"] * 4, "job_ended"]
    assert run.events("job_ended")[0]["steps_reported"] == 4 * 40
    assert run.traced("callback") == []


def test_the_same_script_under_torchrun(tmp_path, reference):
    torchrun(tmp_path, 4, JOBS / "protected.py", "standard")
    assert results_in(tmp_path, "standard") == reference("standard")


@on_torch_and_jax
@pytest.mark.ci
def test_kills(train):
    faults = at_every_point("exit")
    run = train("standard", *faults)
    assert run.blamed() == [("exit", rank) for _, rank, _, _ in faults]
    assert [event["step"] for event in run.events("fault")] == [0, 1, 8, 11, 15, 18, 22, 24, 30, 32, 40]
    assert run.started()[4:] == [rank for _, rank, _, _ in faults]
    assert {event["source"] for event in run.events("recovered")} == {"replica"}
    assert {(entry["rank"], entry["step"]) for entry in run.traced("log")} == {
        (rank, step) for rank in range(4) for step in range(5, 41, 5)
    }
    assert run.warnings() == []
    assert_no_step_done_twice(run)


@pytest.mark.parametrize(
    "kind", [*(pytest.param(kind, marks=pytest.mark.ci) for kind in ("device", "communication")), "memory", "user"]
)
@on_torch_and_jax
def test_raised_errors(train, kind):
    faults = at_every_point(kind)
    run = train("standard", *faults)
    assert run.blamed() == [(kind, rank) for _, rank, _, _ in faults]
    assert sorted(run.started()) == [0, 1, 2, 3]
    sources = [event["source"] for event in run.events("recovered")]
    assert sources == ["replica" if kind == "device" or "update" in point else "own" for _, _, point, _ in faults]
    assert_no_step_done_twice(run)


@on_torch_and_jax
def test_faults_before_the_first_step(train):
    faults = [("exit", 1, "import", None), ("exit", 0, "setup", None), ("device", 2, "protected", None)]
    run = train("standard", *faults, ("exit", 0, "update", 0), ("exit", 0, "update", 1), ("exit", 3, "update", 39))
    assert run.blamed() == [("exit", 1), ("exit", 0), ("device", 2), ("exit", 0), ("exit", 0), ("exit", 3)]
    assert run.started()[4:] == [1, 0, 0, 0, 3]
    assert_no_step_done_twice(run)


def test_bad_results_sticky_errors_crashes_and_cut_links(train):
    faults = [("nan", 2, "nan", 3), ("sticky", 1, "vote", 9), ("segfault", 3, "forward", 17), ("cut", 2, "vote", 25)]
    run = train("standard", *faults)
    assert run.blamed()[:3] == [("result", 2), ("device", 1), ("exit", 3)]
    assert [kind for kind, _ in run.blamed()[3:]] == ["communication"]
    assert run.started()[4:] == [1, 3]
    assert "Segmentation fault" in run.log(3)
    culprit = run.blamed()[3][1]
    assert [rank for rank in range(4) if "communication fault in step" in run.log(rank)] == [culprit]
    assert "was cut short" in run.log(culprit) and "Traceback" in run.log(culprit).split("communication fault")[1]
    assert_no_step_done_twice(run)


@pytest.mark.long
def test_accumulation_and_loss_scaling(train):
    faults = [("exit", 1, "window", 1), ("exit", 0, "update", 2), ("exit", 2, "tail", 3), ("user", 3, "vote", 7)]
    run = train("accumulation", *faults, ("device", 0, "window", 9), ("exit", 3, "backward", 12))
    assert_no_step_done_twice(run)


@pytest.mark.long
def test_gradients_carried_through_skipped_steps(train):
    run = train("carried_gradients", ("exit", 1, "vote", 1), ("exit", 0, "update", 5), ("user", 2, "vote", 8))
    assert [event["step"] for event in run.events("recovered")] == [1, 6, 8]


@pytest.mark.long
@pytest.mark.parametrize("name", ["unused_parameters", "static_graph", "communication_hook", "awkward_tensors"])
def test_wrapper_options(train, name):
    run = train(name, *[("exit", step % 4, "vote", step) for step in (0, 1, 2, 3)], ("exit", 0, "update", 6))
    assert run.started()[4:] == [0, 1, 2, 3, 0]
    assert run.warnings() == []


@pytest.mark.long
@pytest.mark.parametrize("script", ["protected.py", "in_loop.py"])
@pytest.mark.parametrize("name", ["one_warm_up", "long_warm_up"])
@pytest.mark.parametrize("option", ["", "static_graph_after_"])
def test_a_wrapper_that_the_set_up_has_warmed_up(launch, reference, script, option, name):
    faults = [("exit", 1, "vote", 0), ("user", 2, "backward", 2), ("exit", 0, "vote", 4)]
    run = launch("--worker_num=4", JOBS / script, option + name, faults=faults).assert_finished()
    assert run.blamed() == [(kind, rank) for kind, rank, _, _ in faults]
    assert results_in(run.folder, option + name) == reference(option + name) != []


def test_sub_groups_and_collectives_of_the_script(train):
    faults = [("exit", 3, "groups", None), ("exit", 0, "top", 2), ("exit", 2, "send", 4), ("exit", 1, "update", 6)]
    run = train("own_collectives", *faults, ("communication", 3, "tail", 8))
    assert run.started()[4:] == [3, 0, 2, 1]
    assert_no_step_done_twice(run)


@pytest.mark.long
@pytest.mark.parametrize("name", ["collective_in_update", "averaged_buffers"])
def test_an_update_that_no_peer_can_finish_is_undone(train, name):
    run = train(name, ("exit", 0, "update", 1), ("exit", 2, "update", 7))
    assert [event["step"] for event in run.events("recovered")] == [1, 7]
    assert run.started()[4:] == [0, 2]
    assert any("first copies the protected state" in warning for warning in run.warnings())


@pytest.mark.long
def test_two_models_and_a_backward_pass_inside_the_update(train):
    train("adversarial", ("exit", 1, "vote", 1), ("exit", 0, "update", 3), ("user", 2, "vote", 6))


@pytest.mark.long
def test_a_loop_for_each_epoch(train):
    faults = [("exit", 1, "between", 0), ("exit", 0, "vote", 6), ("user", 2, "between", 1), ("exit", 3, "between", 2)]
    assert_no_step_done_twice(train("outer_epoch_loop", *faults))


@pytest.mark.long
def test_objects_built_outside_the_function(train):
    faults = [("user", 1, "vote", 0), ("device", 0, "top", 3), ("exit", 0, "update", 5), ("exit", 2, "tail", 8)]
    run = train("built_outside", *faults)
    assert len({entry["pid"] for entry in run.traced("once")}) == len(run.traced("once")) == 6
    assert_no_step_done_twice(run)


@pytest.mark.long
def test_with_no_replica_or_snapshot_the_job_starts_over(train):
    run = train("built_outside", *[("device", rank, "update", 4) for rank in range(4)], flags=["--snapshot_every=off"])
    assert [(event["source"], event["step"], event["steps_lost"]) for event in run.events("recovered")] == [
        ("scratch", 0, 4)
    ]
    assert "STARTS OVER" in run.console


@pytest.mark.long
def test_loops_in_a_row_and_early_stopping(train):
    faults = [("exit", 1, "update", 3), ("exit", 2, "between", None), ("exit", 0, "top", 6), ("user", 3, "vote", 9)]
    run = train("phases", *faults, ("exit", 1, "every_update", 12), ("exit", 3, "end", None))
    assert max(entry["step"] for entry in run.traced("update")) == 11
    assert_no_step_done_twice(run)


LOADER_FAULTS = [("exit", 1, "top", 3), ("user", 2, "update", 6), ("exit", 0, "vote", 11), ("exit", 3, "top", 14)]


@pytest.mark.long
@pytest.mark.parametrize("name", ["workers", "persistent_workers", "stateful_workers", "list_of_batches"])
def test_loaders(train, name):
    run = train(name, *LOADER_FAULTS, ("exit", 2, "vote", 19))
    assert run.warnings() == []


@pytest.mark.long
@pytest.mark.ci
def test_iterators_that_the_steps_advance(train):
    run = train("own_iterators", *LOADER_FAULTS)
    assert len(run.events("recovered")) == len(LOADER_FAULTS)
    assert run.warnings() == []


@pytest.mark.long
@pytest.mark.parametrize("name", ["stream_with_state", "stateful_loader"])
def test_a_stream_with_state_is_not_replayed(train, name):
    run = train(name, *LOADER_FAULTS)
    assert run.warnings() == []
    assert len(run.traced("sample")) <= 4 * (3 * 28 + 3 * 4 * len(LOADER_FAULTS))


@pytest.mark.long
def test_a_stream_without_state_is_replayed_with_a_warning(train):
    (warning,) = train("replayed_stream", *LOADER_FAULTS).warnings()
    assert "replays" in warning
