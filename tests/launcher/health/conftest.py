import os
import subprocess
from pathlib import Path

import pytest


class Gpus:
    """One host's GPUs, behind the stand-in for NVML."""

    def __init__(self, folder, library, count):
        self.folder = folder
        folder.mkdir()
        (folder / "xids").touch()
        self.set("count", count)
        paths = os.pathsep.join(filter(None, [str(library), os.environ.get("LD_LIBRARY_PATH")]))
        self.variables = {"FAKE_NVML": str(folder), "LD_LIBRARY_PATH": paths}

    def set(self, name, number):
        """`init`, `wait` and `N.error` are what those calls return. libnvidia-ml.c has the other names."""
        (self.folder / "draft").write_text(str(number))
        (self.folder / "draft").replace(self.folder / name)
        return self

    def raise_xids(self, gpu, *numbers):
        with (self.folder / "xids").open("a") as file:
            file.write("".join(f"{gpu} {number}\n" for number in numbers))


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("libnvidia-ml.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def new_gpus(tmp_path, library, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    return lambda name="gpus", count=4: Gpus(tmp_path / name, library, count)


@pytest.fixture
def gpus(new_gpus):
    return new_gpus()
