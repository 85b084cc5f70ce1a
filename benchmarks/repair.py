"""How fast a rank gets 1 GB of state from a replica, beside torch.distributed's send of the same tensors.

Both are measured in turn in one job of two ranks. With no arguments, this starts that job.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TENSORS, TENSOR_FLOATS = 60, 1 << 22
ROUNDS = 7
TARGET = 0.7


def job_of_two():
    import torch
    import torch.distributed as dist

    import rankguard

    def send(rank, tensors, into):
        dist.barrier()
        began = time.perf_counter()
        for tensor in into() if rank else tensors:
            dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
        dist.barrier()
        return time.perf_counter() - began

    @rankguard.resilient
    def train(job):
        model = torch.nn.ParameterList(torch.full([TENSOR_FLOATS], float(index)) for index in range(TENSORS))
        job.protect(model=rankguard.per_group(model, [0, 1]))
        tensors = [parameter.data for parameter in model]
        for step in job.steps(2 * ROUNDS + 2):
            if step >= 2 and step % 2 == 0:
                seconds = {
                    "send, into new tensors": send(job.rank, tensors, lambda: list(map(torch.empty_like, tensors))),
                    "send, into tensors in use": send(job.rank, tensors, lambda: tensors),
                }
                if job.rank:
                    Path(f"sent_{step}.json").write_text(json.dumps(seconds))
            elif step >= 2 and job.rank and not (struck := Path(f"struck_{step}")).exists():
                struck.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            with job.update():
                pass

    train()


def main():
    with tempfile.TemporaryDirectory() as name:
        command = [sys.executable, "-m", "rankguard", "run", "--worker_num=2", "--snapshot_every=off", __file__, "job"]
        done = subprocess.run(command, cwd=name, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        events = list(map(json.loads, Path(name, "rankguard_logs/events.jsonl").read_text().splitlines()))
        sends = [json.loads(path.read_text()) for path in Path(name).glob("sent_*.json")]
    recoveries = [event for event in events if event["event"] == "recovered"]
    assert [event["source"] for event in recoveries] == ["replica"] * ROUNDS
    stages = [event["seconds"] for event in events if event.get("name") == "repair"]
    seconds = {name: [send[name] for send in sends] for name in sends[0]}
    seconds["repair, less the set-up"] = [s - e["setup_seconds"] for s, e in zip(stages, recoveries, strict=True)]
    seconds["the whole recovery"] = [event["seconds"] for event in recoveries]
    print(f"{4 * TENSORS * TENSOR_FLOATS / 1e6:.0f} MB of state, as medians and ranges of {ROUNDS}")
    for name, values in seconds.items():
        print(f"  {name:28} {statistics.median(values):6.2f} s  ({min(values):.2f} to {max(values):.2f})")
    for name in sends[0]:
        ratio = statistics.median(seconds[name]) / statistics.median(seconds["repair, less the set-up"])
        print(
            f"  repair's speed to {name:26} {ratio:5.2f}   target: {TARGET}, {'met' if ratio >= TARGET else 'MISSED'}"
        )


if __name__ == "__main__":
    job_of_two() if sys.argv[1:] else main()
