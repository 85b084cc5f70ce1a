"""The agent's part in writing checkpoints. The script needs no framework, so it starts fast."""

import json
import sys

import pytest
from launching import wait_for

import rankguard

# It waits at the top of step HOLD until the file `go` exists.
COUNTER = """
    import os, pathlib, sys, time, rankguard

    @rankguard.resilient(framework="numpy")
    def train(job):
        state = job.protect(total=0)
        out = pathlib.Path(os.environ["TEST_OUT"])
        for step in job.steps(int(sys.argv[1])):
            if str(step) == os.environ.get("HOLD"):
                (out / "held").touch()
                while not (out / "go").exists():
                    time.sleep(0.005)
            with job.update():
                state.total += step

    train()
"""
# Until the file `go` exists, each call that the launcher makes on a draft waits, as on a dead NFS server.
ON_A_HUNG_DISK = """if True:
    import os, sys, time
    from rankguard.cli.main import main

    def hang(event, arguments):
        if event in ("open", "os.mkdir", "os.remove", "os.scandir", "shutil.rmtree"):
            while "/.partial-step_" in str(arguments[0]) and not os.path.exists("go"):
                time.sleep(0.01)

    sys.addaudithook(hang)
    sys.exit(main())
"""


def test_training_goes_on_while_checkpoints_are_dropped_from_a_hung_disk(start, script):
    flags = ["--checkpoint_dir=saved", "--checkpoint_every=1"]
    run = start(*flags, script(COUNTER), 280, launcher=[sys.executable, "-c", ON_A_HUNG_DISK], HOLD="275")
    try:
        wait_for((run.folder / "held").exists)  # more checkpoints than the queue takes
        assert not run.saved_steps()
    finally:
        (run.folder / "go").touch()
    run.wait().assert_finished()
    assert any("gives way to a newer" in warning for warning in run.warnings())
    assert rankguard.load(run.folder / "saved")["total"] == sum(range(280))
    assert not list(run.folder.glob("saved/.partial-*"))


@pytest.mark.long
def test_a_replacement_host_records_the_source_that_the_job_started_from(cluster, start, script, tmp_path):
    counter = script(COUNTER)
    source = tmp_path / "source"
    branch = tmp_path / "branch"
    start(f"--checkpoint_dir={source}", "--checkpoint_every=10", counter, 20).wait().assert_finished()
    later = (source / "step_00000020").rename(tmp_path / "later")
    flags = [f"--resume_from={source}", f"--checkpoint_dir={branch}", "--checkpoint_every=1", "--checkpoint_keep=99"]
    cluster.plan(counter, 40, flags=[*flags, "--skip_steps=12:14"], HOLD="10")
    first, second = (cluster.start(f"host{node}", f"--node_rank={node}", size=1, total=2) for node in range(2))
    wait_for((cluster.folder / "held").exists)
    later.rename(source / "step_00000020")  # the other run has gone on
    cluster.kill(second)
    cluster.release()
    replacement = cluster.start("replacement", size=1, total=2)
    assert [first.wait().code, replacement.wait().code] == [0, 0]
    # Whichever host is the last to write its share of a checkpoint writes the manifest.
    manifests = [json.loads(path.read_text()) for path in sorted(branch.glob("step_*/manifest.json"))]
    assert [[entry["step"] for entry in manifest["sources"]] for manifest in manifests] == [[10]] * len(manifests)
    assert [manifest["skipped_steps"] for manifest in manifests[-20:]] == [[[12, 14]]] * 20
