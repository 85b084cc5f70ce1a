"""The share of a step that finding state takes, on 2 ranks: `found_state.py [--steps=600] [--case=NAME ...]`.

It times the calls themselves, since 0.5% is lost in the noise between two runs. The mean includes the longer checks at
steps 16, 32, 64 and so on, which the median leaves out.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

TARGET = 0.005
WARM_UP = 10
CASES = {
    "plain": "The overhead benchmark's job",
    "changing_values": "With counters, a best score, a schedule, a prefetched batch and a list of 100,000 losses",
    "large_constants": "With a million objects, a vocabulary of 100,000 words and a constant tensor of 256 MB",
    "many_modules": "A transformer of 400 modules",
}
STEP_CALLS = ("_capture", "_review", "note_update", "save")
STEP_PARTS = (*STEP_CALLS, "write")
START_CALLS = ("enter", "enter_loop")


def time_calls(periods):
    """Adds a Counter of seconds to `periods` at each update."""
    from rankguard.worker.discovery.found_state import Discovery

    def timed(name, method):
        def call(*arguments, **named):
            if named.get("entering"):
                periods.append(Counter(began=time.perf_counter()))
            began = time.perf_counter()
            result = method(*arguments, **named)
            seconds = time.perf_counter() - began
            periods[-1][name] += seconds
            return result

        # Else its frame would count as the script's, and `periods` would be found and saved in each step.
        call.__code__ = call.__code__.replace(co_filename=method.__code__.co_filename)
        return call

    for name in (*START_CALLS, *STEP_CALLS):
        setattr(Discovery, name, timed(name, getattr(Discovery, name)))


def time_writes(periods):
    """What found entries add to a write: it takes off the time that other buffers need for the states without them."""
    from rankguard.state.format.local_state import FOUND
    from rankguard.state.memory.files import new_local_buffer_files
    from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint
    from rankguard.worker.discovery.edits import ENTRY_NAME

    write = LocalBuffers.write
    control = LocalBuffers(new_local_buffer_files())
    last_named = None

    def timed_write(buffers, commit_index, point, state):
        nonlocal last_named
        entered = time.perf_counter()
        named = {name: data for name, data in state.items() if not name.startswith(FOUND) and name != ENTRY_NAME}
        writes = [(buffers, state)]
        if point is not StepPoint.STEP_START or named != last_named:  # else only found state has called for this write
            writes.insert(commit_index % 2, (control, named))  # in turns, since the second finds the caches warm
        last_named = named
        seconds = Counter()
        for target, entries in writes:
            began = time.perf_counter()
            write(target, commit_index, point, entries)
            seconds[target] = time.perf_counter() - began
        periods[-1]["entries"] = sum(name.startswith(FOUND) for name in state)
        periods[-1]["write"] += seconds[buffers] - seconds[control]
        periods[-1]["measuring"] += time.perf_counter() - entered - seconds[buffers]

    LocalBuffers.write = timed_write


def measure(case, steps):
    periods = [Counter()]
    time_calls(periods)
    time_writes(periods)
    sys.path.append(str(Path(__file__).parent / "peers"))
    sys.argv[1:] = [f"--steps={steps}"]
    if case == "plain":
        importlib.import_module("job_rankguard")
    else:
        getattr(importlib.import_module("found_state_workload"), case)()
    Path(f"result_{os.environ['RANK']}.json").write_text(json.dumps(periods))


def seconds_in(periods, parts=STEP_PARTS):
    return sum(period[part] for period in periods for part in parts)


def run(case, steps):
    """The periods of the rank that spent more time on finding state. The first is the set-up."""
    command = [
        sys.executable,
        "-m",
        "rankguard",
        "run",
        "--worker_num=2",
        __file__,
        f"--job={case}",
        f"--steps={steps}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            sys.exit(done.stdout[-3000:])
        results = [json.loads(path.read_text(), object_hook=Counter) for path in Path(folder).glob("result_*.json")]
    return max(results, key=lambda periods: seconds_in(periods[WARM_UP:-1]))


def report(periods):
    steps = periods[WARM_UP:-1]
    seconds = periods[-1]["began"] - steps[0]["began"] - seconds_in(steps, ["measuring"])
    share = seconds_in(steps) / seconds
    each = [seconds_in([step]) for step in steps]
    parts = (f"{part.lstrip('_')} {1e6 * seconds_in(steps, [part]) / len(steps):.0f}" for part in STEP_PARTS)
    print(f"  {1e6 * statistics.mean(each):.0f} us in a step of {1000 * seconds / len(steps):.1f} ms", end=": ")
    print(f"{share:.2%}; target: under {TARGET:.1%}, {'met' if share < TARGET else 'MISSED'}")
    print(f"  {steps[-1]['entries']} entries; {', '.join(parts)} us", end="; ")
    print(f"median {1e6 * statistics.median(each):.0f} us, longest {1000 * max(each):.1f} ms")
    print(f"  once: {1000 * seconds_in(periods, ['enter']):.1f} ms as the function is entered", end=", ")
    print(f"{1000 * seconds_in(periods, ['enter_loop']):.1f} ms for the search at the loop's start", end=", ")
    print(f"{1000 * seconds_in(periods[:WARM_UP]):.1f} ms in the first {WARM_UP} steps", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps <= WARM_UP:
        parser.error(f"--steps must be above {WARM_UP}, since the first ones are timed apart")
    if options.job:
        measure(options.job, options.steps)
        return
    for case in options.case or CASES:
        print(CASES[case], flush=True)
        report(run(case, options.steps))


if __name__ == "__main__":
    main()
