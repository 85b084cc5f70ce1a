"""`rankguard train` as users type it."""

import contextlib
import json
import os
import pty
import re
import shutil
from pathlib import Path

import pytest
from configs import all_features, single
from launching import on_torch_and_jax
from outputs import header, names, rows

from rankguard.cli.main import main
from rankguard.trainer import train

EXAMPLES = Path(__file__).parents[2] / "examples/multitask"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no config is named"),
        (["job.json", "other.json"], "one config file, not both"),
        (["--restrat=a", "job.json"], "unknown option --restrat; did you mean --restart?"),
        (["job.json", "--worker_nun=2"], "did you mean --worker_num?"),
        (["job.json", "-f", "a.pb"], "--init-frz-model is not supported"),
        (["-m", "job.json"], "--module is an option of `rankguard run` alone"),
        (["job.json", "-r"], "expected one argument"),
        (["job.json", "-r", "a", "--init_model=b"], "--restart and --init-model exclude each other"),
        (["missing.yaml"], "missing.yaml: cannot be read: No such file"),
        (["--worker_num", "2", "job.json", "-i", "model.ckpt"], "job.json: --init-model model.ckpt.np does not fit"),
        (["broken.json"], "broken.json: loss: importing beside fails with ZeroDivisionError"),
        (["typo.json"], "no module 'besides' is beside the config or installed; did you mean 'beside'?"),
    ],
)
def test_refusals_come_before_any_worker(words, message, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("helpers")))
    train(single())
    Path("beside.py").write_text("1 / 0")
    configs = {"job": single(model__head__args__columns=3), "broken": single(loss="beside:f")}
    for name, config in (configs | {"typo": single(loss="besides:f")}).items():
        Path(f"{name}.json").write_text(json.dumps(config))
    assert main(["train", *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("rankguard_logs").exists()


@pytest.mark.long
def test_a_bar_on_a_terminal_and_plain_lines_elsewhere(start_trainer):
    screen, terminal = pty.openpty()
    run = start_trainer(
        "bar", all_features(), popen={"stdout": terminal, "stderr": terminal}, faults=[("hold", 0, "step", 5)]
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:
        while data := reader.read(4096):
            if re.search(rb"%\|.*\| step \d/24, \d\d:\d\d left", shown := shown + data):
                (run.folder / "go").touch()
    assert run.wait().code == 0
    assert b"step 24: saved" in shown
    plain = start_trainer("plain", all_features()).wait().assert_finished().console
    assert " left\n" in plain
    assert not re.search(r"[\r\x1b]|%\|", (run.folder.with_name("plain") / "console.txt").read_bytes().decode())


@pytest.mark.long
@on_torch_and_jax
def test_the_examples_learn(adapter, start, tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "copy")
    run = start("--worker_num=2", folder / f"{adapter}.yaml", verb="train").wait().assert_finished()
    assert (run.blamed(), run.warnings()) == ([], [])
    last = dict(zip(header(run.folder / "val.log"), map(float, rows(run.folder / "val.log")[-1][1:]), strict=True))
    assert last["error_letters"] < 0.55
    assert last["error_tokens"] < 0.35
    assert len(names("best*", run.folder)) == 2
    flags = ["--finetune", run.folder / "model.ckpt"]
    tuned = start(*flags, folder / f"{adapter}_finetune.yaml", verb="train").wait().assert_finished()
    first, *_, final = (float(row[1]) for row in rows(tuned.folder / "finetuned/lcurve.out"))
    assert final < first < 3
