import re
import tomllib
from pathlib import Path

import pytest

from rankguard.common import torch_versions

ROOT = Path(__file__).parents[2]
OLDEST, NEWEST = ("{}.{}".format(*release) for release in (torch_versions.OLDEST, torch_versions.NEWEST))
NEXT = f"{torch_versions.NEWEST[0]}.{torch_versions.NEWEST[1] + 1}"


@pytest.mark.parametrize(
    "version", ["", f"{OLDEST}.0", f"{OLDEST}.0+cpu", f"{NEWEST}.3+rocm7.1", f"{NEWEST}.0a0+1a2b3c.nv26.12"]
)
def test_no_warning(version):
    assert torch_versions.warning(version) is None


@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("2.9.1+cu128", "torch 2.9.1 is older"),
        (f"{OLDEST}.0a0+1a2b3c.nv26.01", f"torch {OLDEST}.0a0 is older"),
        (f"{NEXT}.0.dev20270101+cu132", f"torch {NEXT}.0.dev20270101 is newer"),
        (f"{NEXT}.0a0+git1a2b3c", "is newer"),
        ("3.0", "is newer"),
        ("main", "of no known release"),
    ],
)
def test_warnings(version, words):
    warning = torch_versions.warning(version)
    assert words in warning
    assert torch_versions.is_warning(warning)


def test_the_manual_and_the_package_give_the_same_range():
    assert re.findall(r"tested with torch (\S+) to (\d+\.\d+)", (ROOT / "docs/limits.md").read_text())[0] == (
        OLDEST,
        NEWEST,
    )
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["torch"] == [f"torch>={OLDEST}"]
