"""The package works when installed outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from launching import environment_for, on_torch_and_jax

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_a_job_recovers(tmp_path, source):
    clone = tmp_path / "clone"
    home = tmp_path / "venv"
    shutil.copytree(ROOT / "rankguard", clone / "rankguard", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    # torch brings setuptools, so the build needs no registry.
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", *offline, "-w", tmp_path, clone)
        (requirement,) = tmp_path.glob("rankguard-*.whl")
    else:
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "copy"]):
            call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command, cwd=clone)
        requirement = f"git+{clone.as_uri()}"
    # The dependencies come from this environment; a path in a .pth file does not bring its editable installs.
    venv.create(home)
    site = next(home.glob("lib/python*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    call(home / "bin/python", "-m", "pip", "install", *offline, "--ignore-installed", requirement, cwd=tmp_path)
    shutil.rmtree(clone)
    assert (site / "rankguard/py.typed").exists()
    assert str(site) in call(home / "bin/python", "-c", "import rankguard; print(rankguard.__file__)", cwd=tmp_path)
    command = [
        home / "bin/rankguard",
        "run",
        "--worker_num=2",
        "--inject=exit:1:2",
        ROOT / "examples/gpt.py",
        "--steps=4",
    ]
    console = call(*command, cwd=tmp_path, env=environment_for(tmp_path))
    assert "rank 1 got the state of rank 0" in console
    assert "step 4: loss" in console


@pytest.mark.long
@on_torch_and_jax
def test_the_demo_on_a_text_of_the_users(tmp_path, adapter):
    (text := tmp_path / "mine.txt").write_text("Grüße, world. " * 500)
    demo = [sys.executable, ROOT / "examples/demo.py", "--steps=12", "--text", text, "--framework", adapter]
    console = call(*demo, cwd=tmp_path, env=environment_for(tmp_path))
    table = console.partition("What each fault cost")[2].splitlines()
    assert [line[:25].split() for line in table[2:5]] == [
        ["killed", "2", "2"], ["device", "error", "0", "5"], ["link", "error", "3", "8"]
    ]  # fmt: skip
    assert "identical, bit for bit" in console
