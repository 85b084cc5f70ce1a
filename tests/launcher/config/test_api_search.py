"""--inject is refused from a task's source only where that leaves no doubt."""

import sys
from pathlib import Path

import pytest

from rankguard.errors import UsageError
from rankguard.launcher.config.resolve import resolve
from rankguard.launcher.config.sources import command_line

LOOP = "import rankguard\n@rankguard.resilient\ndef train(job):\n    for _ in job.steps(9): pass\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """With modules that use the API in each place that Python finds them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")
    files = dict.fromkeys(["helper.py", "pack/inner.py", "extra/far.py", "site/ours/deep.py"], LOOP)
    files |= {
        "pack/__init__.py": "",
        "pack/outer.py": "from . import inner",
        "pack/__main__.py": "from .outer import x",
    }
    files |= {"site/ours/__init__.py": "from .deep import train", "site/theirs.py": "import json", "model.py": "x = 1"}
    for name, source in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)


def resolved(source, *task):
    Path("t.py").write_text(source)
    environment = {"PYTHONPATH": "extra", "PATH": f"{Path(sys.executable).parent}:/bin"}
    return resolve(command_line.parse(["--inject=exit:0:3", *(task or ["t.py"])]), environment)


@pytest.mark.parametrize(
    "source",
    [
        "import os, time, torch.distributed as dist\nfrom torch import nn\nmodel.eval()\nos.path.join('a')",
        '"""Start it with rankguard run."""\nimport jax  # not resilient',
        "import model, theirs, lightning\nfrom transformers import Trainer",
    ],
)
def test_a_script_without_the_api(source):
    with pytest.raises(UsageError, match=r"--inject .* t.py does not use rankguard's API"):
        resolved(source)


def test_a_resilient_function_with_no_loop():
    with pytest.raises(UsageError, match=r"--inject .* t.py has no such loop"):
        resolved("import rankguard, lightning\n@rankguard.resilient\ndef f(job):\n    trainer.fit(model, args.steps)")


@pytest.mark.parametrize(
    "source",
    [
        LOOP,
        "import rankguard as rg\nrg.resilient(lambda job: list(getattr(job, 'steps')(9)))()",
        "from rankguard import trainer",
        "import rankguard as rg\nrg.protect(trainer)",
        "from rankguard import protect as guard\nguard(trainer)",
        "import helper",
        "def main():\n    from pack.outer import inner",
        "from pack import *",
        "import far",
        "import ours",
        "import importlib\nimportlib.import_module('pack.inner')",
        "import sys\nsys.path.append('site/ours')\nimport deep, helper",
        "import os\nos.system('python helper.py')",
    ],
)
def test_the_ways_to_reach_the_api(source):
    assert resolved(source).imports_api


@pytest.mark.parametrize("task", ["-m pack", "python -O helper.py", "run.sh", "--preload=helper t.py"])
def test_other_tasks_that_reach_it(task):
    Path("run.sh").write_text('python "$HERE/helper.py"')
    assert resolved("", *task.split()).imports_api


@pytest.mark.parametrize(
    "source", ["import not_installed", "exec(text)", "__import__(name)", "from os import execv", "torch.hub.load(a, b)"]
)
def test_a_doubt_lets_the_job_start(source):
    options = resolved(source)
    assert not options.imports_api
    assert options.warnings == ("--inject needs rankguard's API, and no use of that was found in t.py",)


def test_libraries_on_the_python_path_are_not_read():
    Path("extra/far.py").write_text("x = 1")
    with pytest.raises(UsageError):
        resolved("import far")
    Path("extra/far-1.0.dist-info").mkdir()

    assert resolved("import far")  # what was not read may have a loop
