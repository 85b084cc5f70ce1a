"""What a snapshot and a checkpoint cost, beside a memory copy, torch.save with fsync, and torch's async_save.

All are measured in turn in one job, on the same state. With no arguments, this starts that job for each size.
"new memory" is one of the job's first two snapshots, which have to fault their pages in.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MEGABYTES = (100, 1000)
ROUNDS = 7
TENSOR_FLOATS = 1 << 20


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def measure(megabytes):
    import torch
    import torch.distributed.checkpoint as dcp

    import rankguard

    count = round(megabytes * 1e6 / (4 * TENSOR_FLOATS))
    model = torch.nn.ParameterList(torch.randn(TENSOR_FLOATS) for _ in range(count))
    copies = [torch.zeros(TENSOR_FLOATS) for _ in range(count)]
    seconds = {name: [] for name in ("memory copy", "snapshot", "checkpoint", "torch.save", "async_save", "new memory")}

    def copy():
        for target, source in zip(copies, model, strict=True):
            target.copy_(source.detach())

    def save():
        with Path("plain.pt").open("wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    def compare():
        seconds["memory copy"].append(timed(copy))
        seconds["torch.save"].append(timed(save))
        began = time.perf_counter()
        future = dcp.async_save(model.state_dict(), checkpoint_id="dcp")
        seconds["async_save"].append(time.perf_counter() - began)
        future.result()

    @rankguard.resilient
    def train(job):
        job.protect(model=model)
        left = time.perf_counter()
        # Snapshots fall before steps 2, 6, 10 and so on, and checkpoints before steps 4, 8, 12.
        for step in job.steps(4 * (ROUNDS + 1) + 1):
            if step == 2:
                seconds["new memory"].append(time.perf_counter() - left)
            if step > 4 and step % 2 == 0:
                seconds["snapshot" if step % 4 else "checkpoint"].append(time.perf_counter() - left)
            while step and step % 4 == 0 and not Path(f"saved/step_{step:08}").exists():
                time.sleep(0.01)
            time.sleep(0.5)  # so that no background work runs into the next measurement
            if step % 4 == 1:
                compare()
                time.sleep(1)
            with job.update():
                pass
            left = time.perf_counter()

    train()
    Path("result.json").write_text(json.dumps({"bytes": 4 * TENSOR_FLOATS * count, "seconds": seconds}))


def snapshot_memory(launcher):
    """The memory of the agent's arena, and the agent's own."""
    (agent,) = psutil.Process(launcher.pid).children()
    arena = next(fd for fd in Path(f"/proc/{agent.pid}/fd").iterdir() if "snapshots" in fd.readlink().name)
    memory = agent.memory_info()
    return 512 * arena.stat().st_blocks, memory.rss - memory.shared


def run(megabytes):
    flags = ["--snapshot_every=2", "--checkpoint_every=4", "--checkpoint_dir=saved", "--checkpoint_keep=1"]
    command = [sys.executable, "-m", "rankguard", "run", *flags, "--hang_timeout=0", __file__, str(megabytes)]
    with tempfile.TemporaryDirectory() as name, (Path(name) / "console").open("w+") as console:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        launcher = subprocess.Popen(command, cwd=name, env=environment, stdout=console, stderr=console)
        samples = []
        while launcher.poll() is None:
            with contextlib.suppress(ValueError, StopIteration, OSError, psutil.Error):  # it is starting or ending
                samples.append(snapshot_memory(launcher))
            time.sleep(0.1)
        if launcher.returncode:
            sys.exit((Path(name) / "console").read_text()[-3000:])
        result = json.loads((Path(name) / "result.json").read_text())
    idle = max(own for arena, own in samples if not arena)
    return result["bytes"], result["seconds"], max(arena + own - idle for arena, own in samples)


def report(what, ratio, target):
    print(f"  {what:58} {ratio:6.2f}   target: at most {target}, {'met' if ratio <= target else 'MISSED'}")


def main():
    stalls = []
    for megabytes in MEGABYTES:
        size, seconds, extra = run(megabytes)
        print(f"{size / 1e6:.0f} MB of state; how long training stands still, as medians and ranges of {ROUNDS + 1}")
        median = {name: statistics.median(values) for name, values in seconds.items()}
        for name, values in seconds.items():
            print(f"  {name:12} {1000 * median[name]:8.1f} ms  ({1000 * min(values):.1f} to {1000 * max(values):.1f})")
        report("checkpoint / torch.save with fsync", median["checkpoint"] / median["torch.save"], 0.2)
        report("checkpoint / async_save", median["checkpoint"] / median["async_save"], 1)
        report("snapshot / memory copy", median["snapshot"] / median["memory copy"], 1.5)
        report("extra host memory / the two snapshots that are kept", extra / (2 * size), 1.1)
        stalls.append(median["checkpoint"] / size)
    report("a checkpoint's stall for each byte, largest state / smallest", stalls[-1] / stalls[0], 1.1)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        main()
