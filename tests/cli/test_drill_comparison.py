"""What a drill concludes from the state and the events of its runs. These are made up here, and no job is started."""

import json
import time
from unittest import mock

import pytest
from launching import JOBS

from rankguard.cli.drill.trial import Trial
from rankguard.cli.main import main
from rankguard.proto.drill_folder import InjectedFault
from rankguard.state.format.local_state import FOUND
from rankguard.state.format.tree import pack
from rankguard.worker.injection import drill_state

FAULT_STEP = 4


class Items:
    """Stands in for `Protected`."""

    def __init__(self, values):
        self.values = values

    def shared(self):
        return {key: pack(value) for key, value in self.values.items()}

    def audited_among(self, _):
        return []


@pytest.fixture
def drill(tmp_path, monkeypatch, capsys):
    """`state_of` gets the run's name and the step. What it gives as bytes is rank-local, and the rest is shared."""
    monkeypatch.setenv("WORLD_SIZE", "1")

    def run_drill(state_of, inexact=None):
        runs = []

        def run(trial, flags, task, plan):
            runs.append(name := trial.folder.path.name)
            trial.folder.write_plan(plan)
            for step in range(10):
                if plan and step == FAULT_STEP:
                    record_fault(trial.folder, inexact)
                state = {"weights": step} | state_of(name, step)
                entries = {key: value for key, value in state.items() if isinstance(value, bytes)}
                items = Items({key: value for key, value in state.items() if key not in entries})
                trial.folder.record_state(0, drill_state.state_digests(step + 1, step + 1, items, entries))

        monkeypatch.setattr(Trial, "run", run)
        code = main(["drill", f"--log_dir={tmp_path}", "--kinds=kill", "--faults=1", str(JOBS / "drilled.py")])
        return code, len(runs), capsys.readouterr().out

    return run_drill


def record_fault(folder, inexact):
    folder.record_injection(0, InjectedFault(time.time(), FAULT_STEP, 0, "step"))
    events = [
        {"event": "fault", "kind": "exit", "rank": 0, "message": "was killed"},
        {"event": "recovered", "source": "snapshot", "steps_lost": 0, "exact": not inexact, "inexact": inexact},
    ]
    (folder.path / "events.jsonl").write_text("".join(f"{json.dumps(e | {'time': time.time()})}\n" for e in events))


def is_after_fault(run, step):
    return run == "faults" and step >= FAULT_STEP


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        (f"{FOUND}tokens", "tokens"),
        (f"{FOUND}fit:meter.sum", "meter.sum"),
        (f"{FOUND}__main__:losses#3", "losses"),
        (f"{FOUND}history['a:secret#1'].best", "history"),
        (f"{FOUND}batches/position", "batches"),
        (f"buffer/{FOUND}fit:teacher/norm.running_mean", "teacher"),
        ("loader 0/position", "loader 0"),
        ("loader 0.sampler.generator", "loader 0.sampler.generator"),
        ("random/numpy", "numpy generator"),
    ],
)
def test_it_names_the_variable_that_a_recovery_has_lost_and_not_the_clock(drill, entry, name):
    code, _, said = drill(lambda run, step: {entry: b"%d" % is_after_fault(run, step), f"{FOUND}mfu": run.encode()})
    assert code == 1
    assert f"The bits DIFFER: first after step 4, in {name!r} on rank 0.\n" in said
    assert "NOT PROTECTED" in said


@pytest.mark.parametrize("value", [b"local", ["shared"]])
def test_a_variable_that_only_one_run_has_differs(drill, value):
    code, _, said = drill(lambda run, step: {} if is_after_fault(run, step) else {f"{FOUND}fit:best": value})
    assert (code, "first after step 4, in 'best' on rank 0." in said) == (1, True)


def test_found_state_that_becomes_shared_later_after_a_fault_does_not_differ(drill):
    def state_of(run, step):
        is_shared = step >= (8 if run == "faults" else FAULT_STEP)
        return {f"{FOUND}net": [step]} if is_shared else {f"{FOUND}net.weight": b"%d" % step}

    assert drill(state_of)[:2] == (0, 2)


def test_values_from_a_clock_are_left_out_by_name(drill):
    code, runs, said = drill(lambda run, _: {f"{FOUND}elapsed": run.encode(), f"{FOUND}tokens": b"1"})
    assert (code, runs) == (0, 3)
    assert "as a clock's values do: elapsed.\n" in said
    assert "after each of 10 steps: weights, tokens.\n" in said


def test_neither_an_unseeded_generator_nor_the_order_of_chunks_calls_for_another_run(drill):
    def state_of(run, step):
        chunks = [(f"{FOUND}losses#0", b"a"), (f"{FOUND}losses#1", b"b")]
        return dict(sorted(chunks, reverse=is_after_fault(run, step))) | {"random/python": run.encode()}

    assert drill(state_of)[:2] == (0, 2)


@pytest.mark.parametrize(("first_step", "runs"), [(0, 2), (7, 3)])
def test_a_found_model_that_is_not_deterministic_is_not_left_out(drill, first_step, runs):
    code, made, said = drill(lambda run, step: {f"{FOUND}model": [run if step >= first_step else ""]})
    assert (code, made) == (1, runs)
    assert f"NOT DETERMINISTIC: with no fault at all, two runs differ after step {first_step}, in 'model'" in said


def test_an_inexact_recovery_fails_it_though_the_bits_are_the_same(drill):
    code, _, said = drill(lambda *_: {}, inexact=["stream"])
    assert (code, "1 recovery was NOT EXACT: 'stream' did not come back." in said) == (1, True)


def test_an_unchanged_entry_is_hashed_once(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    items = Items({})
    best = b"weights"
    with mock.patch.object(drill_state.xxhash, "xxh3_64_intdigest", return_value=1) as digest:
        for step in range(3):
            drill_state.state_digests(step, step, items, {f"{FOUND}best": best})
    assert [call.args[0] for call in digest.call_args_list].count(best) == 1
