"""Which code counts as the script's own."""

import argparse
import collections
import dataclasses
import functools
import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import rankguard.errors
from rankguard.worker.interpreter import frames
from rankguard.worker.interpreter.script_code import ScriptCode

SOURCE = "class Meter:\n def add(self): pass\ndef main(): pass\n"


@dataclasses.dataclass
class Config:
    rate: float = 0.1


def main():
    pass


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load_module(name, path, register=True):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(SOURCE)
        spec = importlib.util.spec_from_file_location(name, tmp_path / path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if register:
            monkeypatch.setitem(sys.modules, name, module)
        return module

    return load_module


def verdicts(script, module):
    return {script.owns_module(module), script.owns_class(module.Meter), script.owns_code(module.main.__code__)}


def test_code_that_is_not_installed_is_the_scripts(load):
    script = ScriptCode(main)
    assert script.owns_class(Config)
    assert verdicts(script, load("meters", "project/meters.py")) == {True}
    assert verdicts(script, load("plugin", "project/plugin.py", register=False)) == {True}


def test_a_library_that_is_installed_beside_the_script_is_not_the_scripts(load, tmp_path, monkeypatch):
    library = load("library", "project/library/__init__.py")
    own = load("meters", "project/meters.py")
    (tmp_path / "project/library-1.0.dist-info").mkdir()
    (tmp_path / "project/library-1.0.dist-info/RECORD").write_text("library/__init__.py,sha256=x,60\n")
    monkeypatch.syspath_prepend(tmp_path / "project")
    script = ScriptCode(main)
    assert (verdicts(script, library), verdicts(script, own)) == ({False}, {True})


def test_libraries_and_rankguard_are_not_the_scripts():
    script = ScriptCode(frames.read_variables)
    assert not any(map(script.owns_module, [sys, os, json, np, rankguard, frames]))
    classes = [int, collections.deque, argparse.Namespace, np.ndarray, np.random.Generator, rankguard.errors.UsageError]
    assert not any(map(script.owns_class, classes))
    functions = [os.path.join, json.dumps, np.isscalar, frames.read_variables]
    assert not any(script.owns_code(function.__code__) for function in functions)


@pytest.mark.parametrize("wrap", [lambda function: function, functools.partial, functools.cache])
def test_the_installed_package_of_the_function_is_the_scripts(load, wrap):
    package = load("lab", "site-packages/lab/__init__.py")
    train = load("lab.train", "site-packages/lab/train.py")
    meters = load("lab.tools.meters", "site-packages/lab/tools/meters.py")
    other = load("lab_logger", "site-packages/lab_logger.py")
    script = ScriptCode(wrap(train.main))
    assert [verdicts(script, module) for module in (package, train, meters, other)] == [{True}] * 3 + [{False}]


@pytest.mark.parametrize("arguments", [["-c", "exec(input())"], ["-"], ["-m", "lab.train"]])
def test_the_main_module_is_the_scripts_however_it_is_run(tmp_path, arguments):
    source = (
        "import sys; from rankguard.worker.interpreter.script_code import ScriptCode; main = lambda: 0; "
        "script = ScriptCode(main); import lab; "
        "print(script.owns_code(main.__code__), script.owns_class(type('Meter', (), {})), script.owns_module(lab))"
    )
    package = tmp_path / "site-packages/lab"
    package.mkdir(parents=True)
    (package / "train.py").write_text(source)
    command = [sys.executable, *arguments]
    printed = subprocess.check_output(command, input=source, text=True, cwd=package.parent)
    assert printed.split() == ["True", "True", str("-m" in arguments)]
