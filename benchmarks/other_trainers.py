"""A kill and a step under transformers' and Lightning's trainers, beside torchrun with the trainer's own checkpoints.

The kill comes in the step after a save, which is torchrun's best case, and once rankguard's standby is ready.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from comparison import against, alternate, spread
from taking_turns import make_pipes

WORKLOAD = Path(__file__).with_name("other_trainers_workload.py").absolute()
SIDES = ("rankguard", "torchrun")
RANKS = 2
# With the store that it shares by default, torchrun's restarted workers may read the dead ones' addresses.
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
LAUNCHERS = {
    "rankguard": ["rankguard", "run"],
    "torchrun": ["torch.distributed.run", "--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--max_restarts=1"],
}


def start(side, folder, *arguments):
    command = [sys.executable, "-m", *LAUNCHERS[side], f"--nproc_per_node={RANKS}"]
    command += ["--local_addr=127.0.0.1"] if side == "torchrun" else []
    environment = os.environ | VARIABLES
    with (folder / "console").open("ab") as console:
        command += [WORKLOAD, f"--side={side}", *arguments]
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=console, stderr=console)


def finish(jobs, folder):
    try:
        if any(job.wait() for job in jobs):
            sys.exit((folder / "console").read_text())
    finally:
        for job in jobs:
            job.terminate()


def downtime(arguments, side, folder):
    """From the kill until every rank has finished the interrupted step."""
    finish([start(side, folder, *arguments, "--kill")], folder)
    finished = max(float((folder / f"finished {rank}").read_text()) for rank in range(RANKS))
    return finished - float((folder / "killed").read_text())


def step_seconds(arguments, turns):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_pipes(folder, SIDES, RANKS)
        finish([start(side, folder, *arguments, f"--turns={turns}") for side in SIDES], folder)
        return [statistics.mean(json.loads((folder / f"{side}.json").read_text())) for side in SIDES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--library", choices=["transformers", "lightning"], default="transformers")
    parser.add_argument("--model", choices=["distilgpt2", "tiny"], default="distilgpt2")
    parser.add_argument("--only", choices=["kill", "step"])
    args = parser.parse_args()
    if args.model == "distilgpt2":
        from huggingface_hub import snapshot_download

        snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    arguments = [f"--library={args.library}", f"--model={args.model}"]
    title = f"{args.library}, {args.model}: {RANKS} ranks on {len(os.sched_getaffinity(0))} cores"
    if args.only != "step":
        alternate(f"A kill under {title}", partial(downtime, arguments), args.rounds, target=0.1)
    if args.only != "kill":
        rounds = [step_seconds(arguments, args.turns) for _ in range(args.rounds)]
        print(f"A step under {title}")
        for side, seconds in zip(SIDES, zip(*rounds, strict=True), strict=True):
            print(f"  {side:10} {spread(seconds, 1000)} ms")
        ratios = [ours / theirs for ours, theirs in rounds]
        print(f"  ratio      {against(statistics.median(ratios), 1.03)}; rounds: {spread(ratios, digits=3)}")


if __name__ == "__main__":
    main()
