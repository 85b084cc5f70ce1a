"""What the launcher foresees from a script's text."""

import pytest

from rankguard.launcher.config.task.command import resolve_task
from rankguard.launcher.config.task.script_scan import scan_task

SET = "os.environ['OMP_NUM_THREADS'] = '3'\n"


@pytest.fixture
def read(script):
    return lambda source: scan_task(resolve_task([str(script("import os\n" + source))], None, {}), {"MKL_OLD"}, [])


@pytest.mark.parametrize(
    ("source", "presets"),
    [
        (SET + "import torch", {"OMP_NUM_THREADS": "3"}),
        ("import rankguard\nos.environ.setdefault('MKL_NEW', '2')\nfrom torch import nn", {"MKL_NEW": "2"}),
        ("os.environ.setdefault('MKL_OLD', '2')\nimport torch", {}),
        ("import torch.nn\n" + SET, {}),
        ("os.environ['MASTER_PORT'] = str(port)\nimport torch", {}),
        ("import settings\nimport torch", {"OMP_NUM_THREADS": "3"}),
        ("def later():\n    " + SET + "import torch\nlater()", {}),
    ],
)
def test_what_the_fork_server_can_share(read, script, source, presets):
    script("import os\n" + SET, "settings.py")
    reading = read(source)
    assert (reading.presets, reading.why_not_forked, reading.needs_framework) == (presets, "", True)


@pytest.mark.parametrize(
    "source",
    [
        "os.environ['OMP_NUM_THREADS'] = str(count)\nimport torch",
        "if flag:\n    " + SET + "import torch",
        "import numpy\n" + SET + "import torch",
        "def early():\n    " + SET + "early()\nimport torch",
        "os.environ.update(settings)\nimport torch",
        "del os.environ['OMP_NUM_THREADS']\nimport torch",
        "os.putenv('OMP_NUM_THREADS', '3')\nimport torch",
        "dotenv.load_dotenv()\nimport torch",
    ],
)
def test_what_needs_a_fresh_interpreter(read, source):
    assert read(source).why_not_forked.startswith("script.py:")


def test_a_module_that_hides_one_of_pythons(read, script):
    script("", "socket.py")
    assert "socket.py hides" in read("import socket, torch").why_not_forked


def test_whether_a_framework_is_needed(read, script):
    script("def f():\n    import transformers", "helper.py")
    assert [read(source).needs_framework for source in ("import json", "import helper")] == [False, True]


def test_the_compilers_settings_count_after_the_import_too(read):
    assert read("import torch\nos.environ['TORCHDYNAMO_DISABLE'] = '1'").tunes_compiler
    assert not read("import torch").tunes_compiler


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("import rankguard as rg\n@rg.resilient\ndef f(job): ...", True),
        ("from rankguard import resilient", True),
        ("import rankguard\nrankguard.protect(trainer)", True),
        ("from rankguard import protect", True),
        ("print(args.resilient, args.protect)", False),
    ],
)
def test_whether_the_api_is_named(read, source, named):
    assert read(source).names_the_api == named


@pytest.mark.parametrize(
    ("source", "imports"),
    [
        ("from trl import A, B\nos.environ['X'] = x", [(["trl", "trl:A", "trl:B"], {}, [])]),
        ("import torch\nos.environ['X'] = '1'\nimport trl", [(["trl"], {"X": "1"}, [])]),
        ("import torch\ndef f():\n    import trl\nf()\nos.environ['X'] = '1'", [(["trl"], {}, ["X"])]),
        ("import trl as t\nt.A()\ndef f():\n    del os.environ['X']", [(["trl"], {}, []), (["trl:A"], {}, ["X"])]),
        ("def never_called():\n    import trl", []),
        ("import datasets", []),
    ],
)
def test_the_imports_of_the_trainers_libraries(read, script, source, imports):
    script("", "datasets.py")
    assert [(one.names, dict(one.variables), one.unknown_variables) for one in read(source).libraries] == imports


@pytest.mark.parametrize(
    ("source", "protects"),
    [
        ("import rankguard\nrankguard.protect(trainer)", True),
        ("from rankguard import protect as guard", True),
        ("import fitting", True),
        ("import rankguard\n# rankguard.protect(trainer)", False),
        ("import rankguard\n@rankguard.resilient\ndef train(job):\n    job.protect(model=model)", False),
        ("import fitting, rankguard\nrankguard.resilient(train)", False),
    ],
)
def test_whether_a_trainer_is_protected(read, script, source, protects):
    script("import rankguard\ndef fit(trainer):\n    rankguard.protect(trainer).fit()", "fitting.py")
    assert read(source).protects_trainer is protects
