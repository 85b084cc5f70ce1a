"""Scripts under transformers' and Lightning's trainers end as they do under torchrun without rankguard."""

import signal
import subprocess
import sys

import pytest
from launching import JOBS, RANKGUARD, environment_for, json_lines, results_in, torchrun, wait_for
from safetensors.torch import load_file

import rankguard

long = pytest.mark.long
both = pytest.mark.parametrize("library", ["transformers", "lightning"])

# In the order of their coming. transformers' count optimizer steps; Lightning's passes count batches.
FAULTS = {
    "transformers": [
        ("exit", 1, "forward", 0),
        ("exit", 0, "update", 2),
        ("cut", 1, "window", 3),
        ("exit", 1, "evaluation", 4),
        ("device", 0, "forward", 5),
        ("exit", 0, "saved", 6),
        ("exit", 1, "epoch start", 6),
        ("exit", 1, "step end", 7),
    ],
    "lightning": [
        ("exit", 1, "window", 1),
        ("exit", 0, "update", 2),
        ("exit", 0, "saved", 3),
        ("cut", 1, "forward", 7),
        ("exit", 1, "evaluation", 6),
        ("exit", 0, "save", 6),
        ("exit", 1, "epoch start", 6),
        ("device", 0, "forward", 12),
        ("exit", 1, "batch end", 8),
    ],
}


def script_for(library):
    return JOBS / f"under_{library}.py"


def faults_at(library, *points):
    return [fault for fault in FAULTS[library] if fault[2] in points]


@pytest.fixture
def reference(tmp_path):
    def results(library, *words):
        folder = tmp_path / "-".join(["torchrun", *(word.partition("=")[0] for word in words)])
        if not folder.exists():
            folder.mkdir()
            torchrun(folder, 2, script_for(library), *words)
        assert len(results_in(folder, "trainer")) == 2
        return results_in(folder, "trainer")

    return results


@pytest.fixture
def train(launch, reference):
    def run_script(library, *words, faults=(), flags=()):
        run = launch("--worker_num=2", *flags, script_for(library), "protect", *words, faults=faults).assert_finished()
        assert results_in(run.folder, "trainer") == reference(library, *words), run.console[-6000:]
        assert all(event["exact"] for event in run.events("recovered"))
        return run

    return run_script


def assert_only_the_killed_were_replaced(run):
    assert run.started()[2:] == [rank for kind, rank, *_ in run.planned if kind == "exit"], run.console[-6000:]


def assert_recovered_in_place(run):
    assert_only_the_killed_were_replaced(run)
    assert [event["steps_lost"] for event in run.events("recovered")] == [0] * len(run.planned), run.console[-6000:]


def traced(run, what, rank=0):
    return [entry for entry in run.traced(what) if entry["rank"] == rank]


@both
def test_faults_in_each_part_of_the_loop(train, library):
    run = train(library, faults=FAULTS[library])
    assert_recovered_in_place(run)
    assert run.warnings() == []
    named = [(kind, rank) for kind, rank in run.blamed() if kind != "communication"]
    assert named == [(kind, rank) for kind, rank, *_ in run.planned if kind != "cut"]


@long
def test_a_fault_in_an_evaluation_or_a_save_does_not_log_again(train):
    run = train("transformers", faults=[("exit", 1, "evaluation", 6), ("exit", 1, "saved", 8)])
    logs = [(entry["step"], entry["keys"]) for entry in traced(run, "log")]
    assert [step for step, keys in logs if "loss" in keys] == [3, 6, 9]
    assert [step for step, keys in logs if "eval_loss" in keys] == [2, 4, 6, 8, 10]


@long
@pytest.mark.parametrize("words", ["sft lora", "dpo", "dpo lora", "dpo precompute"])
def test_trl_and_peft(train, words):
    assert_recovered_in_place(train("transformers", *words.split(), faults=FAULTS["transformers"]))


@long
def test_checkpointing_that_a_callback_turns_on(train):
    assert_recovered_in_place(train("transformers", "late_checkpointing", faults=[("exit", 1, "forward", 3)]))


@long
def test_work_by_epochs_with_persistent_workers_and_a_schedule_on_plateaus(train):
    faults = [*faults_at("transformers", "forward", "update", "saved", "epoch start"), ("exit", 1, "evaluation", 9)]
    assert_recovered_in_place(train("transformers", "epochs", faults=faults))


@long
@pytest.mark.parametrize("words", ["workers", "stream", "two_loaders", "manual"])
def test_other_loaders_and_manual_optimization_under_lightning(train, words):
    assert_recovered_in_place(
        train("lightning", words, faults=faults_at("lightning", "window", "forward", "batch end"))
    )


@long
def test_a_stream_that_rank_0_dispatches_costs_it_its_process_and_no_step(train):
    run = train("transformers", "stream", faults=[("exit", 1, "forward", 1)])
    assert (run.started()[2:], run.recoveries()) == ([1, 0], [("own", 1)])
    assert "a healthy rank gets a new process, since its loader cannot go back" in run.console


@long
@pytest.mark.parametrize(("library", "steps"), [("transformers", 6), ("lightning", 9)])
def test_early_stopping(train, library, steps):
    run = train(library, "early_stop", faults=faults_at(library, "update", "evaluation", "saved"))
    assert_recovered_in_place(run)
    assert [entry["steps"] for entry in run.traced("end")] == [steps, steps]


@both
@long
@pytest.mark.ci
def test_sharded_models_go_back_to_a_snapshot(train, library):
    faults = faults_at(library, "forward", "window", "update", "evaluation", "saved")
    run = train(library, "fsdp", faults=faults, flags=["--snapshot_every=2"])
    assert_only_the_killed_were_replaced(run)
    assert "snapshot" in [source for source, _ in run.recoveries()]


@both
@long
def test_a_nan_a_hang_and_an_injected_fault(train, library):
    faults = [("nan", 1, "nan", 3), ("sleep", 0, "evaluation", 6)]
    run = train(library, faults=faults, flags=["--hang_timeout=5", "--inject=exit:1:8"])
    assert [kind for kind, _ in run.blamed()] == ["result", "hang", "exit"]
    assert run.blamed()[1:] == [("hang", 0), ("exit", 1)]
    assert run.started()[2:] == [0, 1]
    assert "the loss is not finite on rank 1" in run.console
    status = run.command("status", "logs").communicate()[0]
    assert "hang" in status
    assert run.command("report", "logs").wait() == 0


@long
def test_a_fault_after_the_loop_replaces_all_ranks_and_loses_no_step(train):
    run = train("transformers", faults=[("exit", 1, "train end", None)])
    assert sorted(run.started()[2:]) == [0, 1]
    assert [entry["step"] for entry in traced(run, "step")] == list(range(1, 11))


@long
def test_a_model_with_no_seed_keeps_the_healthy_rank(launch):
    faults = [("exit", 0, "forward", 2), ("exit", 1, "forward", 4)]
    run = launch("--worker_num=2", script_for("transformers"), "protect", "unseeded", faults=faults).assert_finished()
    assert_recovered_in_place(run)
    assert len({result["weights"] for result in results_in(run.folder, "trainer")}) == 1


@long
@pytest.mark.parametrize(
    ("library", "name"),
    [("transformers", "checkpoint-4"), ("transformers", "checkpoint-6"), ("lightning", "epoch=0-step=3.ckpt")],
)
def test_resuming_from_the_trainers_own_checkpoint(train, reference, tmp_path, library, name):
    reference(library, "keep")
    checkpoint = tmp_path / "torchrun-keep/output" / name
    later = [fault for fault in FAULTS[library] if fault[2] in ("step end", "batch end")]
    first = ("exit", 1, "forward", None)
    run = train(library, f"resume={checkpoint}", faults=[first, *later])
    assert_recovered_in_place(run)


@both
@long
def test_sigterm_and_a_second_launch(start, reference, tmp_path, library):
    def launch_again(*words, faults=()):
        flags = ["--worker_num=2", f"--checkpoint_dir={tmp_path}/saved"]
        return start(*flags, script_for(library), "protect", *words, faults=faults, TEST_OUT=str(out))

    (out := tmp_path / "out").mkdir()
    first = launch_again(faults=[("hold", 1, "evaluation", 6)])
    wait_for((out / "injected_0").exists)
    first.process.send_signal(signal.SIGTERM)
    wait_for(lambda: "asked to stop" in first.console)
    (out / "go").touch()
    assert first.wait().code == 75
    second = launch_again("resume=no such checkpoint").wait().assert_finished()
    assert [event["step"] for event in second.events("resumed")] == first.saved_steps()[-1:]
    assert "the job goes on from rankguard's state" in second.console
    assert results_in(out, "trainer") == reference(library)


@long
@pytest.mark.parametrize(
    ("library", "fewer", "more"), [("transformers", "steps=4", "steps=10"), ("lightning", "epochs=2", "epochs=4")]
)
def test_a_finished_job_goes_on_if_its_limit_is_raised(launch, tmp_path, library, fewer, more):
    flags = ["--worker_num=2", f"--checkpoint_dir={tmp_path}/saved", script_for(library), "protect", "constant"]
    runs = [launch(*flags, words).assert_finished() for words in (fewer, fewer, more)]
    first, same, longer = ({entry["step"] for entry in traced(run, "step")} for run in runs)
    end = traced(runs[2], "end")[0]["steps"]
    assert (same, first | longer) == (set(), set(range(min(first), end + 1)))
    assert end > max(first) >= min(longer) - 1


@both
@long
def test_skipped_steps(launch, library):
    run = launch("--worker_num=2", "--skip_steps=1:3", script_for(library), "protect", "epochs").assert_finished()
    assert [entry["steps"] for entry in traced(run, "end")] == [7 if library == "transformers" else 10]


@both
@long
def test_a_drill(launch, library):
    longer = "steps=30" if library == "transformers" else "epochs=10"
    flags = ["--worker_num=2", "--seed=1", "--faults=6", "--kinds=kill,link,device,nan"]
    run = launch(*flags, script_for(library), "protect", longer, verb="drill").assert_finished()
    assert "The bits are the same through 6 faults" in run.console


@long
def test_the_export_of_an_adapter_is_what_the_trainer_saves(launch, tmp_path):
    flags = ["--worker_num=2", f"--checkpoint_dir={tmp_path}/saved"]
    run = launch(*flags, script_for("transformers"), "protect", "lora").assert_finished()
    subprocess.run([*RANKGUARD, "export", tmp_path / "saved", tmp_path / "adapter"], check=True)
    ours = load_file(tmp_path / "adapter/adapter_model.safetensors")
    theirs = load_file(run.folder / "output/checkpoint-10/adapter_model.safetensors")
    assert {name: tensor.tolist() for name, tensor in ours.items()} == {name: t.tolist() for name, t in theirs.items()}
    assert {"model", "optimizer", "scheduler"} <= rankguard.load(tmp_path / "saved").keys()


@both
@long
def test_under_torchrun_it_changes_nothing(reference, library):
    assert reference(library, "protect") == reference(library)


@long
def test_under_plain_python_and_on_one_rank(launch, tmp_path):
    (alone := tmp_path / "alone").mkdir()
    command = [sys.executable, script_for("transformers"), "protect"]
    subprocess.run(command, env=environment_for(alone), check=True)
    faults = [("exit", 0, "forward", 3)]
    run = launch("--worker_num=1", "--snapshot_every=2", *command[1:], faults=faults).assert_finished()
    assert len(json_lines(alone / "trace.jsonl")) > 10
    assert results_in(run.folder, "trainer") == results_in(alone, "trainer")


@long
def test_a_script_that_does_not_come_to_its_call_is_restarted(launch, reference):
    run = launch("--worker_num=2", script_for("transformers"), faults=[("exit", 1, "forward", 3)]).assert_finished()
    assert sorted(run.started()[2:]) == [0, 1]
    assert results_in(run.folder, "trainer") == reference("transformers")


@long
def test_a_model_that_the_trainer_has_not_wrapped_is_refused(launch):
    run = launch("--worker_num=2", script_for("transformers"), "protect", "evaluate_first")
    assert (run.code, run.started()) == (1, [0, 1])
    assert "each rank would train a model of its own" in run.console
