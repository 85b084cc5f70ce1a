"""How soon a dead host is noticed with the default settings, and whether busy cores raise a false alarm.

Three agents train on loopback, beside four spinning processes for each core. A host "dies" by SIGSTOP to all its
processes, which closes no connection, so only its silence shows. With no arguments, this starts that job.
"""

import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from event_log import events_of

HOSTS = 3
SPINNERS_A_CORE = 4
QUIET_SECONDS = 120
ROUNDS = 7
TARGET_SECONDS = 3.0


def job_of_three():
    import torch

    import rankguard

    @rankguard.resilient
    def train(job):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 1000))
        optimizer = torch.optim.AdamW(model.parameters())
        job.protect(model=model, optimizer=optimizer)
        for _ in job.steps(10**9):
            model(torch.randn(64, 1000)).square().mean().backward()
            with job.update():
                optimizer.step()
                optimizer.zero_grad()
            Path("stepped").touch()

    train()


def events(folder, name):
    return events_of(folder / "0", name)


def wait_for(condition, agents):
    while not condition():
        if any(agent.poll() is not None for agent in agents):
            sys.exit("a host has left the job")
        time.sleep(0.05)


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def measure(folder, agents):
    wait_for((folder / "stepped").exists, agents)
    time.sleep(QUIET_SECONDS)
    delays = []
    for round_ in range(1, ROUNDS + 1):
        if len(events(folder, "fault")) >= round_:
            break
        host = psutil.Process(agents[1 + round_ % 2].pid).children(recursive=True)
        died = time.time()
        signal_all(host, signal.SIGSTOP)
        wait_for(lambda count=round_: len(events(folder, "fault")) >= count, agents)
        delays.append(events(folder, "fault")[-1]["time"] - died)
        signal_all(host, signal.SIGCONT)
        wait_for(lambda count=round_: len(events(folder, "recovered")) >= count, agents)
        time.sleep(3.1)
    return delays, len(events(folder, "fault")) - len(delays)


def main():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = [f"--nnodes={HOSTS}", f"--master_port={probe.getsockname()[1]}", "--snapshot_every=1"]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:

        def start(*arguments):
            process = subprocess.Popen([sys.executable, *arguments], cwd=name, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        spinners = [start("-c", "while True: pass") for _ in range(SPINNERS_A_CORE * len(os.sched_getaffinity(0)))]
        agents = [
            start("-m", "rankguard", "run", *flags, f"--node_rank={node}", f"--log_dir={node}", __file__, "job")
            for node in range(HOSTS)
        ]
        delays, false_alarms = measure(Path(name), agents)
    print(f"{HOSTS} hosts and {len(spinners)} spinning processes")
    print(f"  false alarms in {QUIET_SECONDS} s and {len(delays)} recoveries: {false_alarms}   target: 0")
    if delays:
        print(
            f"  a dead host is noticed after {statistics.median(delays):.2f} s ({min(delays):.2f} to {max(delays):.2f})"
            f"   target: {TARGET_SECONDS:g} s, {'met' if max(delays) <= TARGET_SECONDS else 'MISSED'}"
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        job_of_three()
    else:
        main()
