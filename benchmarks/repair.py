"""How fast a rank gets 1 GB of state from a replica, beside torch.distributed's send of the same tensors.

Both are measured in turn in one job of two ranks. With no arguments, this runs that job without and with
--encrypt_state, and then times the delivery of as much state to a buddy's snapshot server, both ways in turn.
Last, it times a whole recovery with 2,000 and with 20,000 small parameters under AdamW. --growth does only that.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from event_log import events_of

TENSOR_FLOATS = 1 << 22
TENSOR_BYTES = 4 * TENSOR_FLOATS
TARGET = 0.7
ENCRYPTION_LIMIT = 0.8  # of the repair's speed; with less, state is not encrypted by default
REPAIR = "repair, less the set-up"
MANY_TENSORS = (2_000, 20_000)


def job_of_two(rounds, count):
    import torch
    import torch.distributed as dist

    import rankguard

    def send(rank, tensors, into):
        dist.barrier()
        began = time.perf_counter()
        if rank:
            for tensor in into():
                dist.recv(tensor, 0)
        else:
            for tensor in tensors:
                dist.send(tensor, 1)
        dist.barrier()
        return time.perf_counter() - began

    @rankguard.resilient
    def train(job):
        model = torch.nn.ParameterList(torch.full([TENSOR_FLOATS], float(index)) for index in range(count))
        job.protect(model=rankguard.per_group(model, [0, 1]))
        tensors = [parameter.data for parameter in model]
        for step in job.steps(2 * rounds + 2):
            if step >= 2 and step % 2 == 0:
                seconds = {
                    "send, into new tensors": send(job.rank, tensors, lambda: list(map(torch.empty_like, tensors))),
                    "send, into tensors in use": send(job.rank, tensors, lambda: tensors),
                }
                if job.rank:
                    Path(f"sent_{step}.json").write_text(json.dumps(seconds))
            elif step >= 2 and job.rank and not Path(f"killed_{step}").exists():
                Path(f"killed_{step}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            with job.update():
                pass

    train()


def job_of_many_tensors(rounds, count):
    import torch

    import rankguard

    @rankguard.resilient
    def train(job):
        torch.manual_seed(0)
        model = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(count // 2))
        optimizer = torch.optim.AdamW(model.parameters())
        job.protect(model=rankguard.per_group(model, [0, 1]), optimizer=optimizer)
        for step in job.steps(rounds + 3):
            with job.attempt():
                if step >= 3 and job.rank and not Path(f"killed_{step}").exists():
                    Path(f"killed_{step}").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                for parameter in model.parameters():
                    parameter.grad = torch.ones_like(parameter)
                with job.update():
                    optimizer.step()
                    optimizer.zero_grad()

    train()


def run_job(folder, job, rounds, count, *flags):
    """Returns the events of its recoveries."""
    command = [sys.executable, "-m", "rankguard", "run", "--worker_num=2", "--snapshot_every=off", *flags]
    command += [__file__, f"--job={job}", f"--rounds={rounds}", f"--tensors={count}"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    recoveries = events_of(Path(folder, "rankguard_logs"), "recovered")
    assert [event["source"] for event in recoveries] == ["replica"] * rounds
    return recoveries


def print_growth(rounds):
    print(f"A recovery less the set-up, by the number of parameter tensors, as medians and ranges of {rounds}")
    medians = []
    for count in MANY_TENSORS:
        with tempfile.TemporaryDirectory() as name:
            seconds = [event["seconds"] - event["setup_seconds"] for event in run_job(name, "many", rounds, count)]
        medians.append(statistics.median(seconds))
        print(f"  {count:<28,} {medians[-1]:6.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})", flush=True)
    print(f"  {MANY_TENSORS[1] // MANY_TENSORS[0]} times the tensors take {medians[1] / medians[0]:.1f} times as long")


def time_repairs(rounds, count, *flags):
    with tempfile.TemporaryDirectory() as name:
        recoveries = run_job(name, "large", rounds, count, *flags)
        logs = Path(name, "rankguard_logs")
        stages = [event["seconds"] for event in events_of(logs, "stage") if event["name"] == "repair"]
        sends = [json.loads(path.read_text()) for path in Path(name).glob("sent_*.json")]
    seconds = {name: [send[name] for send in sends] for name in sends[0]}
    seconds[REPAIR] = [s - e["setup_seconds"] for s, e in zip(stages, recoveries, strict=True)]
    seconds["the whole recovery"] = [event["seconds"] for event in recoveries]
    return seconds


def run_snapshot_servers(secrets, ports):
    """Real snapshot servers and real memory, around which there is no job."""
    from rankguard.launcher.snapshots.regions import Regions
    from rankguard.launcher.snapshots.server import SnapshotServer
    from rankguard.launcher.system.background import Changes
    from rankguard.proto import control_pb2 as pb
    from rankguard.state.memory.files import ArenaFiles

    async def serve():
        tasks = []
        context = SimpleNamespace(
            tasks=SimpleNamespace(start=lambda work: tasks.append(asyncio.create_task(work))),
            placement=SimpleNamespace(replicated_host=pb.HostSlot(agent="sender", size=1)),
            regions=Regions(ArenaFiles()),
            store=SimpleNamespace(add_replica=lambda *_: None, make_room_for_replica=lambda *_: None),
            changes=Changes(),
        )
        ports.send([SnapshotServer(context, secret).listen("127.0.0.1") for secret in secrets])
        await asyncio.gather(*tasks)

    asyncio.run(serve())


def time_deliveries(rounds, count):
    from rankguard.proto import control_pb2 as pb
    from rankguard.proto.security.keys import derive_keys
    from rankguard.proto.security.session import peer_secret
    from rankguard.state.memory.snapshot_client import SnapshotClient

    identity = derive_keys(os.urandom(32).hex()).peer
    secrets = {"to a buddy": peer_secret(identity, False), "to a buddy, encrypted": peer_secret(identity, True)}
    ours, theirs = multiprocessing.Pipe()
    buddy = multiprocessing.Process(target=run_snapshot_servers, args=[list(secrets.values()), theirs], daemon=True)
    buddy.start()
    theirs.close()  # so that its death ends the wait
    endpoints = [pb.Endpoint(address="127.0.0.1", port=port) for port in ours.recv()]
    clients = {name: SnapshotClient(endpoint, secrets[name]) for name, endpoint in zip(secrets, endpoints, strict=True)}
    delivery = pb.BuddyDelivery(agent="sender", snapshot=pb.HeldSnapshot()).SerializeToString()
    state = memoryview(b"\1" * (count * TENSOR_BYTES))
    seconds = {name: [] for name in clients}
    for _ in range(rounds + 1):
        for name, client in clients.items():
            began = time.perf_counter()
            client.deliver(delivery, state)
            seconds[name].append(time.perf_counter() - began)
    buddy.kill()
    return {name: values[1:] for name, values in seconds.items()}  # the first gives the buddy's memory its pages


def main(rounds, count):
    seconds = time_repairs(rounds, count)
    encrypted = time_repairs(rounds, count, "--encrypt_state")
    seconds |= {"repair, encrypted": encrypted[REPAIR], "recovery, encrypted": encrypted["the whole recovery"]}
    seconds |= time_deliveries(rounds, count)
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    print(f"{count * TENSOR_BYTES / 1e6:.0f} MB of state, as medians and ranges of {rounds}")
    for name, values in seconds.items():
        print(f"  {name:28} {medians[name]:6.2f} s  ({min(values):.2f} to {max(values):.2f})")
    for name in ("send, into new tensors", "send, into tensors in use"):
        ratio = medians[name] / medians[REPAIR]
        verdict = "met" if ratio >= TARGET else "MISSED"
        print(f"  repair's speed to {name:26} {ratio:5.2f}   target: {TARGET}, {verdict}")
    ratio = medians[REPAIR] / medians["repair, encrypted"]
    print(f"  speed with encryption to without, a repair   {ratio:5.2f}   on by default from {ENCRYPTION_LIMIT}")
    ratio = medians["to a buddy"] / medians["to a buddy, encrypted"]
    print(f"  speed with encryption to without, a buddy    {ratio:5.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tensors", type=int, default=60, help="of 16 MiB each")
    parser.add_argument("--growth", action="store_true", help="only the recoveries with many small tensors")
    parser.add_argument("--job", choices=["large", "many"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        {"large": job_of_two, "many": job_of_many_tensors}[args.job](args.rounds, args.tensors)
    else:
        if not args.growth:
            main(args.rounds, args.tensors)
        print_growth(args.rounds)
