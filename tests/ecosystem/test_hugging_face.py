"""distilgpt2 under the trainers, with and without protection: `make test-ecosystem`."""

import pytest
from launching import JOBS, results_in, torchrun

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(1200)]


def test_the_trainer_resumes_after_a_restart(start):
    run = start("--nproc-per-node=2", "--max-restarts=1", JOBS / "hf_trainer.py", "out", 5).wait(1000).assert_finished()
    assert (run.blamed(), run.started(), run.warnings()[1:]) == ([("exit", 1)], [0, 1, 0, 1], [])
    steps = [(entry["attempt"], entry["step"]) for entry in run.traced("step") if entry["rank"] == 1]
    assert steps == [(0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (1, 4), (1, 5), (1, 6)]
    losses = run.traced("losses")[0]["losses"]
    assert len(losses) == 6 and losses[-1] < losses[0]
    first, second = results_in(run.folder, "trainer")
    assert first == second
    assert "\r" not in run.console


@pytest.mark.parametrize("example", ["lora_transformers.py", "lora_lightning.py"])
def test_the_lora_examples_through_a_kill(start, tmp_path, monkeypatch, example):
    monkeypatch.chdir(tmp_path)
    command = [JOBS.parents[1] / "examples" / example, "--passages=44", "--out=adapter"]
    torchrun(tmp_path, 2, *command)
    run = start("--worker_num=2", "--inject=exit:0:7", *command).wait(1000).assert_finished()
    assert (run.blamed(), run.started(), run.warnings()) == ([("exit", 0)], [0, 1, 0], [])
    adapter = "adapter/adapter_model.safetensors"
    assert (run.folder / adapter).read_bytes() == (tmp_path / adapter).read_bytes()
