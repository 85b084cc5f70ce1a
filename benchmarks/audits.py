"""The share of a loop's time that the default audits take, on 2 ranks: `audits.py [--seconds=60] [--width=768]`.

It times every audit on each rank, with the wait for the other one, since 0.5% is lost in the noise between two runs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 0.005
SETTINGS = {"default settings": [], "--snapshot_every=off": ["--snapshot_every=off"]}
STEPS_BETWEEN_TIME_CHECKS = 16


def measure(options):
    import mlp
    import torch

    import rankguard
    from rankguard.worker.step.between_steps import ActionRunner

    audit = ActionRunner._audit
    audits = []

    def timed_audit(actions, items, began, *others, **named):
        audit(actions, items, began, *others, **named)
        audits.append(time.monotonic() - began)

    ActionRunner._audit = timed_audit

    @rankguard.resilient
    def train(job):
        model, optimizer = mlp.build(options.width)
        job.protect(model=model, optimizer=optimizer)
        began = time.monotonic()
        for step in job.steps(10**9):
            loss = model(torch.randn(64, 256)).square().mean()
            loss.backward()
            with job.update(loss):
                optimizer.step()
                optimizer.zero_grad()
            if step % STEPS_BETWEEN_TIME_CHECKS == 0 and any(job.gather(time.monotonic() - began > options.seconds)):
                break
        Path(f"result_{job.rank}.json").write_text(json.dumps([time.monotonic() - began, audits]))

    train()


def run(flags):
    """The loop's seconds and each audit's, on the rank that spent more time in audits."""
    command = [sys.executable, "-m", "rankguard", "run", "--worker_num=2", *flags, __file__, "--job", *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            sys.exit(done.stdout[-3000:])
        results = [json.loads(path.read_text()) for path in Path(folder).glob("result_*.json")]
    return max(results, key=lambda result: sum(result[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        measure(options)
        return
    for name, flags in SETTINGS.items():
        seconds, audits = run(flags)
        share = sum(audits) / seconds
        print(f"{name}: {len(audits)} audits of {1000 * min(audits):.1f} to {1000 * max(audits):.1f} ms", end=" ")
        print(f"in {seconds:.1f} s: {share:.2%}; target: under {TARGET:.1%}, {'met' if share < TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
