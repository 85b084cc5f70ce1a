import json
import os
from pathlib import Path

import launching
import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def start_trainer(tmp_path):
    """Starts `rankguard train` on three ranks, in a folder of that name."""
    runs = []

    def start(name, config, *flags, kind="numpy", nccl=None, **settings):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "job.json").write_text(json.dumps(config | {"backend": "faulty_backend:FaultyBackend"}))
        variables = {
            "PYTHONPATH": os.pathsep.join(
                map(str, [Path(__file__).parents[2], Path(__file__).with_name("helpers"), launching.JOBS])
            ),
            "TEST_BACKEND": kind,
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        if nccl:
            variables |= nccl | {"PYTHONPATH": os.pathsep.join([nccl["PYTHONPATH"], variables["PYTHONPATH"]])}
        runs.append(launching.start(folder, "--worker_num=3", "job.json", *flags, verb="train", **variables | settings))
        return runs[-1]

    yield start
    for run in runs:
        run.stop()
