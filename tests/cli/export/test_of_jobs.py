"""What `rankguard export` makes of real jobs' checkpoints loads in the libraries that it is meant for."""

import json

import launching
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import rankguard
from rankguard.cli.export import arrays
from rankguard.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:fan_in_fan_out")
TOKENS = torch.arange(12).reshape(2, 6)


def run_job(folder, kind, ranks):
    flags = [f"--worker_num={ranks}", "--checkpoint_dir=saved", "--no_standby"]
    run = launching.start(folder, *flags, launching.JOBS / "exported.py", kind, HF_HUB_OFFLINE="1")
    return run.wait().assert_finished().folder


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.long)])
def plain(tmp_path_factory, request):
    return run_job(tmp_path_factory.mktemp("plain"), "plain", request.param)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("pretrained"), "pretrained", 2)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def export(job, out, *flags):
    return main(["export", str(job / "saved"), str(out), *flags])


def expected(job, name):
    return torch.load(job / f"expected/{name}.pt")


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def assert_same_logits(model, job, name):
    assert_same(model.eval()(TOKENS).logits, expected(job, name)["logits"])


def base_of(job):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(job / "expected/base")


@pytest.mark.parametrize("block_bytes", [1 << 20, 50])
@pytest.mark.parametrize("name", ["model", "sharded", "split"])
def test_wrappers_are_dropped_and_shards_and_buffers_are_put_together(plain, tmp_path, monkeypatch, name, block_bytes):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", block_bytes)
    state = expected(plain, name)["state"]
    state = {key.replace("_orig_mod.", "").removeprefix("module."): tensor for key, tensor in state.items()}
    assert export(plain, tmp_path / "plain", f"--item={name}") == 0
    assert_same(load_file(tmp_path / "plain/model.safetensors"), state)
    assert export(plain, tmp_path / "dcp", f"--item={name}", "--format=dcp") == 0
    loaded = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp")
    assert_same(loaded, state)


def test_a_new_optimizer_loads_its_state(plain, out):
    saved = rankguard.load(plain / "saved")["optimizer"]
    parameters = [torch.zeros_like(state["exp_avg"], requires_grad=True) for state in saved["state"].values()]
    optimizer = torch.optim.Adam(parameters, lr=5)
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    assert export(plain, out, "--item=optimizer", "--format=dcp") == 0
    dcp.load(state := optimizer.state_dict(), checkpoint_id=out)
    assert_same(state["state"], saved["state"])
    assert state["param_groups"][0]["lr"] == 0.001


def test_the_rank_says_whose_values_are_taken(plain, tmp_path, capsys):
    assert export(plain, tmp_path / "refused", "--item=stage") == 2
    assert "--rank" in capsys.readouterr().err
    for name in ("stage", "own", "model"):
        assert export(plain, tmp_path / f"{name}.safetensors", f"--item={name}", "--rank=1") == 0
    assert [load_file(tmp_path / f"{name}.safetensors")["w"][0] for name in ("stage", "own")] == [1, 1]
    means = [rankguard.load(plain / "saved", rank)["model"]["1.running_mean"] for rank in range(2)]
    assert not torch.equal(*means)
    assert_same(load_file(tmp_path / "model.safetensors")["1.running_mean"], means[1])


@pytest.mark.parametrize(
    ("name", "flags"),
    [("model", ["--max_shard_size=5kB"]), ("half", []), ("experts", []), ("pair", ["--module=student"])],
)
def test_from_pretrained_gives_the_trained_model(pretrained, out, name, flags):
    from transformers import AutoModelForCausalLM

    assert export(pretrained, out, f"--item={name}", *flags) == 0
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(model, pretrained, name)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (name != "experts")
    assert (len(list(out.glob("*.safetensors"))) > 1) == (name == "model")


def test_the_configs_are_those_of_save_pretrained(pretrained, out):
    assert export(pretrained, out) == 0
    for name in ("config.json", "generation_config.json"):
        assert json.loads((out / name).read_text()) == json.loads((pretrained / "expected/base" / name).read_text())


@pytest.mark.parametrize("name", ["lora", "two", "unfrozen", "resized", "built_in", "prompt", "holder"])
def test_peft_gives_the_trained_model(pretrained, out, name):
    from peft import PeftModel

    assert export(pretrained, out, f"--item={name}") == 0
    base = base_of(pretrained)
    if name == "resized":
        base.resize_token_embeddings(60, mean_resizing=False)
    assert_same_logits(PeftModel.from_pretrained(base, out), pretrained, name)


@pytest.mark.parametrize(("name", "adapters"), [("lora", 1), ("two", 2), ("resized", 1), ("prompt", 1)])
def test_an_adapters_files_are_those_that_peft_saves(pretrained, out, name, adapters):
    assert export(pretrained, out, f"--item={name}") == 0
    theirs = pretrained / f"expected/{name}_0"
    folders = [path.parent.relative_to(theirs) for path in theirs.rglob("adapter_config.json")]
    assert len(folders) == adapters
    for folder in folders:
        assert_same(*(load_file(root / folder / "adapter_model.safetensors") for root in (out, theirs)))
        ours, wanted = (json.loads((root / folder / "adapter_config.json").read_text()) for root in (out, theirs))
        assert ours == wanted


def test_an_adapter_that_cannot_be_copied_is_refused_and_its_state_dict_is_not(pretrained, out, capsys):
    assert export(pretrained, out, "--item=encoded") == 2
    assert "PEFT computes the saved tensors" in capsys.readouterr().err
    assert export(pretrained, out, "--item=encoded", "--state_dict") == 0
    assert_same(load_file(out / "model.safetensors"), expected(pretrained, "encoded")["state"])
