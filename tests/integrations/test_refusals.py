"""What `rankguard.protect` does not support is refused by name, also with no launcher."""

import json
import subprocess
import sys

import pytest
from launching import JOBS, environment_for

import rankguard


@pytest.mark.parametrize(
    ("given", "named"), [(object(), "given an object of <class 'object'>"), (dict, "given the class dict")]
)
def test_what_is_no_trainer(given, named):
    with pytest.raises(rankguard.UsageError, match=named):
        rankguard.protect(given)


def test_names_to_ignore_must_be_names():
    with pytest.raises(rankguard.UsageError, match="takes names as ignore="):
        rankguard.protect(object(), ignore=[1])


@pytest.mark.long
@pytest.mark.ci
def test_options_and_versions(tmp_path):
    command = [sys.executable, JOBS / "refused_trainers.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment_for(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    messages = json.loads((tmp_path / "messages.json").read_text())
    assert messages.pop("supported") == ["", "", ""]
    assert len(messages) == 12
    assert [
        name for name, message in messages.items() if f"does not support {name.partition('/')[2]}" not in message
    ] == []
