"""Follows docs/tutorial.md as a reader would: saves its script, applies its diffs and runs its commands."""

import re
import shlex
import subprocess
from pathlib import Path

from launching import DEADLINE_SECONDS, environment_for

TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"
HASH = re.compile(r"weights ([0-9a-f]{12})")


def patched(script, diff):
    lines = diff.splitlines()
    before = "\n".join(line[1:] for line in lines if not line.startswith("+"))
    after = "\n".join(line[1:] for line in lines if not line.startswith("-"))
    assert script.count(before) == 1, f"this does not fit the script:\n{diff}"
    return script.replace(before, after)


def run(command, folder):
    environment = environment_for(folder, GLOO_SOCKET_IFNAME="lo", PET_LOCAL_ADDR="127.0.0.1")
    done = subprocess.run(
        shlex.split(command),
        cwd=folder,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=DEADLINE_SECONDS,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


def test_every_command_prints_what_the_page_shows(tmp_path):
    script = tmp_path / "train.py"
    hashes = []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            script.write_text(text)
        elif language == "diff":
            script.write_text(patched(script.read_text(), text))
        else:
            command, *shown = text.splitlines()
            output = run(command.removeprefix("$ "), tmp_path)
            for line in shown:
                if HASH.match(line):
                    (printed,) = HASH.findall(output)
                    hashes.append(printed)
                else:
                    pattern = ".*".join(map(re.escape, line.split("...")))
                    assert re.search(pattern, output), f"{command} does not print {line!r}:\n{output}"
    assert len(hashes) == len(HASH.findall(TUTORIAL.read_text())) > 1
    assert len(set(hashes)) == 1, hashes
