"""`rankguard export` on stored checkpoints: what it picks, what it refuses, and how much memory it takes."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import rankguard
from rankguard.cli.export import arrays
from rankguard.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, step=0, **items):
    rankguard.save(path, items, framework="torch", step=step)


def export(*words):
    return main(["export", *map(str, words)])


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.fixture
def refusal(capsys):
    def of(*words):
        before = sorted(Path().rglob("*"))
        assert export(*words) == 2
        assert sorted(Path().rglob("*")) == before
        return capsys.readouterr().err

    return of


@pytest.mark.parametrize("block_bytes", [1 << 20, 20])
def test_every_kind_of_tensor_comes_out_as_it_went_in(monkeypatch, block_bytes):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", block_bytes)
    tied = torch.randn(5, 3)
    weights = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "half": torch.randn(3, 5).bfloat16(),
        "transposed": torch.randn(4, 7).t(),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "no_rows": torch.empty(0, 2),
        "no_columns": torch.empty(2, 0),
        "scalar": torch.tensor(True),
        "first": tied,
        "second": tied,
    }
    save("saved", model=weights)
    assert export("saved", "plain") == export("saved", "dcp", "--format=dcp") == 0
    assert_same(load_file("plain/model.safetensors"), weights)
    loaded = {key: torch.zeros(tensor.shape, dtype=tensor.dtype) for key, tensor in weights.items()}
    dcp.load(loaded, checkpoint_id="dcp")
    assert_same(loaded, weights)


def test_nested_values_get_dotted_names(capsys):
    rankguard.save("saved", {"params": {"layers": [{"w": np.eye(2)}], "pair": (np.arange(3), 5)}})
    assert export("saved", "plain") == 0
    assert "left out the values that are not tensors (pair.1)" in capsys.readouterr().err
    assert_same(load_file("plain/model.safetensors"), {"layers.0.w": torch.eye(2).double(), "pair.0": torch.arange(3)})
    assert export("saved", "dcp", "--format=dcp") == 0
    dcp.load(loaded := {"pair": [torch.zeros(3, dtype=torch.int64), 0]}, checkpoint_id="dcp")
    assert_same(loaded, {"pair": [torch.arange(3), 5]})


@pytest.mark.parametrize("name", ["checkpoint_v1", "checkpoint_v2", "release/ddp", "release/fsdp"])
def test_stored_checkpoints_give_what_load_gives(name):
    assert export(FIXTURES / name, "out.safetensors") == 0
    assert_same(load_file("out.safetensors"), rankguard.load(FIXTURES / name)["model"])


def test_a_tensor_comes_from_an_unchanged_file():
    assert export(FIXTURES / "checkpoint_v2", "out.safetensors", "--item=table") == 0
    assert_same(load_file("out.safetensors"), {"table": torch.ones(20_000)})


def test_a_jax_jobs_shards_are_put_together():
    name, tree = next(iter(rankguard.load(FIXTURES / "release/sharded_jax").items()))
    assert export(FIXTURES / "release/sharded_jax", "out.safetensors", f"--item={name}") == 0
    found = load_file("out.safetensors")
    assert found
    for key, tensor in found.items():
        wanted = tree
        for part in key.split("."):
            wanted = wanted[part if isinstance(wanted, dict) else int(part)]
        assert tensor.flatten().view(torch.uint8).numpy().tobytes() == wanted.tobytes()


def test_the_index_names_each_tensors_file():
    weights = {f"w{index}": torch.randn(size) for index, size in enumerate([100, 100, 1000, 100])}
    save("saved", model={f"module.{key}": tensor for key, tensor in weights.items()})
    assert export("saved", "out", "--max_shard_size=1kB") == 0
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 5200}
    assert list(index["weight_map"].values()) == [f"model-0000{n}-of-00003.safetensors" for n in (1, 1, 2, 3)]
    assert_same({key: load_file(f"out/{file}")[key] for key, file in index["weight_map"].items()}, weights)


def test_a_folder_stands_for_its_newest_whole_checkpoint(capsys, refusal):
    for step in (1, 2, 3):
        save(f"saved/step_{step:08}", step, model={"w": torch.full([2], float(step))})
    damaged = Path("saved/step_00000003/rank_0.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"!")
    assert export("saved", "out") == 0
    said = capsys.readouterr()
    assert "(step 2)" in said.out and "skipped the damaged checkpoint saved/step_00000003" in said.err
    assert load_file("out/model.safetensors")["w"][0] == 2
    assert "rank_0.safetensors does not match its checksum" in refusal(damaged.parent, "other")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["saved", "out"], "say which item to export with --item; the checkpoint has 'a', 'b', 'count', 'sparse'"),
        (["saved", "out", "--item=c"], "no item 'c'"),
        (["saved", "out", "--item=count"], "'count' holds no tensor"),
        (["saved", "out", "--item=sparse"], "is sparse"),
        (["saved", "out", "--item=sparse", "--format=dcp"], "is sparse"),
        (["saved", "out", "--item=b"], "safetensors has no type for item/b/w, which is complex128"),
        (["saved", "out", "--item=a", "--rank=1"], "no rank 1"),
        (["saved", "out", "--item=a", "--module=net"], "no key of 'a' begins with 'net.'"),
        (["saved", "out", "--item=a", "--max_shard_size=0"], "is not a size"),
        (["saved", "saved/out", "--item=a"], "lies in one"),
        (["saved", "taken", "--item=a"], "taken exists and is no empty folder"),
        (["saved", "taken/mine.safetensors", "--item=a"], "mine.safetensors exists"),
        (["saved", "taken/mine.safetensors/out", "--item=a"], "cannot export"),
        (["saved", "s3://bucket/out"], "is a URL"),
        (["nowhere", "out"], "nowhere does not exist"),
        (["taken", "out"], "is not a checkpoint, nor a folder that holds one"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(refusal, words, message):
    complex_numbers = {"w": torch.ones(2, dtype=torch.complex128)}
    save("saved", a={"w": torch.ones(2)}, b=complex_numbers, count=3, sparse=torch.eye(2).to_sparse())
    Path("taken").mkdir()
    Path("taken/mine.safetensors").write_text("mine")
    assert message in refusal(*words)
    assert Path("taken/mine.safetensors").read_text() == "mine"


def test_an_empty_folder_is_filled(monkeypatch):
    save("saved", model={"w": torch.ones(2)})
    Path("out").mkdir()
    monkeypatch.chdir("out")
    assert export("../saved", ".") == 0
    assert [path.name for path in Path().iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("kind", ["safetensors", "dcp"])
def test_an_error_half_way_leaves_nothing(refusal, monkeypatch, kind):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save("saved", model={"w": torch.ones(2)})
    monkeypatch.setattr(arrays.Array, "read", fail)
    assert "No space left on device" in refusal("saved", "out", f"--format={kind}")


def test_a_checkpoint_that_is_deleted_half_way_is_still_exported(monkeypatch):
    read = arrays.Array.read

    def delete_and_read(*arguments):
        shutil.rmtree("saved", ignore_errors=True)
        return read(*arguments)

    save("saved", model={"w": torch.ones(2)})
    monkeypatch.setattr(arrays.Array, "read", delete_and_read)
    assert export("saved", "out") == 0
    assert not Path("saved").exists()
    assert_same(load_file("out/model.safetensors"), {"w": torch.ones(2)})


# Prints by how many MiB the export has raised the process's peak.
MEASURED = """if True:
    import re, sys
    from rankguard.cli.main import main

    def peak():
        return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

    if "--format=dcp" in sys.argv:
        import torch.distributed.checkpoint
    before = peak()
    assert main(sys.argv[1:]) == 0
    assert ("torch" in sys.modules) == ("--format=dcp" in sys.argv)
    print(peak() - before)
"""


@pytest.mark.parametrize("kind", ["safetensors", pytest.param("dcp", marks=pytest.mark.long)])
def test_memory_stays_below_the_size_of_one_tensor(kind):
    save("saved", model={"w": torch.zeros(64 << 20)})
    command = [sys.executable, "-c", MEASURED, "export", "saved", "out", f"--format={kind}"]
    assert int(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]) < 128
