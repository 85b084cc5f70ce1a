"""Trains a small GPT twice, through three faults and through none, and compares the results bit for bit."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from inputs import read_passages

RANKS = 4
# kind, rank, how far into the run
FAULTS = (("exit", 2, 0.2), ("device", 0, 0.45), ("communication", 3, 0.7))
SCRIPTS = {"torch": "gpt.py", "jax": "gpt_jax.py"}
NAMES = {"exit": "killed", "device": "device error", "communication": "link error"}


def train(title, folder, flags, task):
    print(f"\n=== {title} ===", flush=True)
    command = [sys.executable, "-m", "rankguard", "run", f"--worker_num={RANKS}", f"--log_dir={folder}", *flags]
    command += [*task, f"--out={folder}"]
    began = time.monotonic()
    # Four ranks share the CPU, which needs no GPUs and gives the same bits in every run.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    if code := subprocess.run(command, env=environment).returncode:
        sys.exit(code)
    return time.monotonic() - began


def tensors_of(folder):
    """The bytes of each rank's weights and optimizer moments."""
    for rank in range(RANKS):
        with np.load(folder / f"rank_{rank}.npz") as saved:
            yield from (array.tobytes() for array in saved.values())


def print_costs(folder):
    events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    faults = [event for event in events if event["event"] == "fault"]
    recoveries = [event for event in events if event["event"] == "recovered"]
    print(f"{'fault':14}{'rank':>5}{'step':>6}{'recovery':>10}{'steps lost':>12}  state from")
    for fault, recovery in zip(faults, recoveries, strict=False):
        print(
            f"{NAMES.get(fault['kind'], fault['kind']):14}{fault['rank']:5}{fault['step']:6}"
            f"{recovery['seconds']:8.2f} s{recovery['steps_lost']:12}  {recovery['source']}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's own documentation topics)")
    parser.add_argument("--steps", type=int, default=320)
    parser.add_argument("--framework", choices=SCRIPTS, default="torch")
    args = parser.parse_args()
    if args.steps < 10:
        parser.error("--steps must be 10 or more, to leave room for the faults")
    try:
        read_passages(args.text)
    except (OSError, ValueError) as error:
        parser.error(f"--text: {error}")
    script = os.path.relpath(Path(__file__).with_name(SCRIPTS[args.framework]))
    task = [script, f"--steps={args.steps}"]
    if args.text:
        task.append(f"--text={args.text}")
    injections = [f"--inject={kind}:{rank}:{int(share * args.steps)}" for kind, rank, share in FAULTS]
    Path("rankguard_logs").mkdir(exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix="demo-", dir="rankguard_logs"))

    faulty = train("Training through three faults", logs / "faults", injections, task)
    clean = train("The same job with no fault", logs / "clean", [], task)

    print("\n=== What each fault cost ===")
    print_costs(logs / "faults")
    print(f"\nThe job took {faulty:.1f} s with the faults and {clean:.1f} s without.")
    pairs = list(zip(tensors_of(logs / "faults"), tensors_of(logs / "clean"), strict=True))
    if differing := sum(ours != theirs for ours, theirs in pairs):
        sys.exit(f"The results DIFFER in {differing} of {len(pairs)} tensors.")
    size = sum(len(ours) for ours, _ in pairs)
    print(f"The results are identical, bit for bit: {len(pairs)} tensors, {size:,} bytes, on {RANKS} ranks.")


if __name__ == "__main__":
    main()
