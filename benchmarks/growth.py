"""What must not grow: a recovery's time with the position in the epoch, and a survivor's memory with recoveries.

Run it with plain python. It starts itself as the job.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from event_log import events_of

RANKS = 4
BATCH_SIZE = 64
STEPS = 600
EARLY = range(10, 50, 2)
LATE = range(STEPS - 40, STEPS, 2)


def work(job):
    import torch
    from mlp import build
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return RANKS * BATCH_SIZE * STEPS

        def __getitem__(self, index):
            return torch.randn(256)

    model, optimizer = build()
    job.protect(model=model, optimizer=optimizer)
    loader = DataLoader(Samples(), BATCH_SIZE, sampler=DistributedSampler(Samples()), num_workers=1)
    for step, inputs in job.batches(loader):
        loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
        loss.backward()
        with job.update(loss):
            optimizer.step()
            optimizer.zero_grad()
        if job.rank == 0 and step in (EARLY[0] - 1, STEPS - 1):
            print(psutil.Process().memory_info().rss)


def main():
    kills = ",".join(f"exit:{1 + index % (RANKS - 1)}:{step}" for index, step in enumerate([*EARLY, *LATE]))
    with tempfile.TemporaryDirectory() as logs:
        command = ["-m", "rankguard", "run", f"--worker_num={RANKS}", f"--log_dir={logs}", f"--inject={kills}"]
        done = subprocess.run([sys.executable, *command, __file__], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        seconds = [event["seconds"] for event in events_of(Path(logs), "recovered")]
    early = 1000 * statistics.median(seconds[: len(EARLY)])
    late = 1000 * statistics.median(seconds[len(EARLY) :])
    print(f"Median recovery in an epoch of {STEPS} steps: {early:.0f} ms near its start, {late:.0f} ms near its end")
    print(f"  ratio {late / early:.2f}")
    before, after = (int(line) / 2**20 for line in done.stdout.split())
    print(f"A survivor's resident memory: {before:.0f} MiB at first, {after:.0f} MiB after {len(seconds)} recoveries")
    print(f"  ratio {after / before:.3f}     target: under 1.1")


if __name__ == "__main__":
    if "RANK" in os.environ:
        import rankguard

        rankguard.resilient(work)()
    else:
        main()
