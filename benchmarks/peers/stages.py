"""Where the time after a SIGKILL goes, as the state grows, and with a pretrained model's set-up."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from contenders import rankguard
from event_log import events_of
from huggingface_hub import snapshot_download
from logs import downtimes, steps_of
from running import run

RANKS = 3
FAULT_STEP = 6
JOBS = {
    "1M": ("job_rankguard.py", "--width=768"),
    "10M": ("job_rankguard.py", "--width=2912"),
    "100M": ("job_rankguard.py", "--width=9744"),
    "distilgpt2": ("job_language_model.py",),
}


def measure(job, *arguments):
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        fault = ["--fault=kill", f"--fault_step={FAULT_STEP}", f"--steps={FAULT_STEP + 1}"]
        run([*rankguard(ranks=RANKS, job=job), *fault, *arguments], folder)
        (recovered,) = events_of(folder / "rankguard_logs", "recovered")
        stages = events_of(folder / "rankguard_logs", "stage")
        whole = max(downtimes(folder, RANKS, FAULT_STEP))
        times = [time for _, time in steps_of(folder, 0)]
    return {event["name"]: event["seconds"] for event in stages} | {
        "the script's set-up, in these": recovered["setup_seconds"],
        "noticing, and the step again": whole - recovered["seconds"],
        "all": whole,
        "a step with no fault": (times[FAULT_STEP - 1] - times[2]) / (FAULT_STEP - 3),
    }


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
args = parser.parse_args()
if "distilgpt2" in args.only:
    snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    os.environ["HF_HUB_OFFLINE"] = "1"  # the jobs have no network
print(f"{RANKS} ranks on {len(os.sched_getaffinity(0))} cores; medians of {args.rounds} runs, in ms")
for name in args.only:
    runs = [measure(*JOBS[name]) for _ in range(args.rounds)]
    print(name)
    for part in runs[0]:
        print(f"  {part:32} {1000 * statistics.median(figures[part] for figures in runs):8.0f}", flush=True)
