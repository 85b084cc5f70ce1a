"""Measures the real controller of a large job, with simulated hosts over gRPC on loopback."""

import argparse
import asyncio
import contextlib
import gc
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import grpc
import psutil
from comparison import against, spread

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulation.large.host import HOST_TIMEOUT, LargeHost, job_spec

from rankguard.launcher.controller.stream import orders_in
from rankguard.proto.addresses import CHANNEL_OPTIONS
from rankguard.proto.constants import health_seconds
from rankguard.proto.control_pb2_grpc import ControllerStub
from rankguard.proto.security.keys import KEYS_VARIABLE, NAME, derive_keys
from rankguard.proto.security.token import authorization

RANKS_A_HOST = 8
PATIENCE_SECONDS = 60
STOP_TARGET = 0.5
RECOVERY_TARGET = 2.0


class Stream:
    """One host's. All hosts share one core, so what arrives is noted at once, and waits in `inbox` to be obeyed."""

    def __init__(self, host, port, keys, inbox):
        self.host = host
        self.heard = {}  # when, by kind of order or event
        credentials = grpc.ssl_channel_credentials(keys.controller.authority.encode())
        options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", NAME)]
        self._channel = grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials, options)
        self._call = ControllerStub(self._channel).Attach(metadata=[authorization(keys.call_key)])
        outbox = asyncio.Queue()
        host.connect(outbox.put_nowait)
        self._tasks = [asyncio.create_task(work) for work in (self._send(outbox), self._listen(inbox))]

    async def close(self):
        for task in self._tasks:
            task.cancel()
        await self._channel.close()

    async def _send(self, outbox):
        while True:
            await self._call.write(await outbox.get())

    async def _listen(self, inbox):
        async for message in self._call:
            for order in orders_in(message):
                self.heard[order.notice.event or order.WhichOneof("body")] = time.monotonic()
                inbox.put_nowait((self.host, order))


class Job:
    """Its hosts make one step a second."""

    def __init__(self, hosts, spares, sharded):
        spec = job_spec(hosts, RANKS_A_HOST, spares)
        self.streams = []
        self._hosts = [LargeHost(node, RANKS_A_HOST, spec, sharded) for node in range(hosts + spares)]
        self._working = hosts
        self._token = secrets.token_hex()
        self._keys = derive_keys(self._token)
        self._inbox = asyncio.Queue()
        self._is_training = False
        self.controller = None

    async def connect(self, core):
        """To a new controller. Returns the clocks at the first call."""
        await self.close()
        self.controller = psutil.Popen(
            [sys.executable, "-m", "rankguard.supervisor", "127.0.0.1:0", "", ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"RANKGUARD_TOKEN": self._token, KEYS_VARIABLE: self._keys.to_json()},
        )
        self.controller.cpu_affinity([core])
        port = int(self.controller.stdout.readline())
        began = self.clocks()
        for host in self._hosts:
            self.streams.append(Stream(host, port, self._keys, self._inbox))
            await asyncio.sleep(0)
        return began

    async def close(self):
        if self.controller:
            self.controller.kill()
            self.controller.communicate()
        streams = self.streams
        self.streams = []
        await asyncio.gather(*(stream.close() for stream in streams))

    def clocks(self):
        return time.monotonic(), sum(self.controller.cpu_times()[:2])

    async def until_all_have_heard(self, what, began):
        """The seconds since `began`, and the controller's CPU time in them."""
        expected = self._working if what == "form" else len(self.streams)  # a spare forms no group
        while len(times := [at for stream in self.streams if (at := stream.heard.get(what, 0)) > began[0]]) < expected:
            if time.monotonic() - began[0] > PATIENCE_SECONDS:
                sys.exit(f"only {len(times)} hosts have heard {what!r} after {PATIENCE_SECONDS} s")
            await asyncio.sleep(0.01)
        return max(times) - began[0], self.clocks()[1] - began[1]

    async def resume(self):
        """The ranks' barrier: none resumes before all have repaired."""
        await self._inbox.join()
        for stream in self.streams:
            stream.host.resume()
            await asyncio.sleep(0)
        self._is_training = True

    async def recover(self, cause):
        """The seconds until all have the order to stop, those until all know of the recovery, and the CPU time."""
        self._is_training = False
        began = self.clocks()
        await cause()
        stop, _ = await self.until_all_have_heard("stop", began)
        await self.until_all_have_heard("form", began)
        await self.resume()
        return stop, *await self.until_all_have_heard("recovered", began)

    async def kill_rank(self):
        self._hosts[0].kill(1)

    async def lose_host(self):
        stream = self.streams.pop(len(self.streams) // 2)
        self._hosts.remove(stream.host)
        await stream.close()

    async def obey(self):
        while True:
            host, order = await self._inbox.get()
            if order.HasField("refusal"):
                sys.exit(order.refusal.reason)
            host.obey(order)
            self._inbox.task_done()
            await asyncio.sleep(0)

    async def send_heartbeats(self):
        """They are spread evenly over their period."""
        period = health_seconds(len(self._hosts), HOST_TIMEOUT)
        began = time.monotonic()
        sent = 0
        while True:
            await asyncio.sleep(0.005)
            due = int((time.monotonic() - began) / period * len(self._hosts))
            for turn in range(max(sent, due - len(self._hosts)), due):
                self._hosts[turn % len(self._hosts)].send_heartbeat()
            sent = due

    async def train(self):
        while True:
            await asyncio.sleep(1)
            for host in self._hosts if self._is_training else ():
                host.step += 1


def show_recoveries(title, runs):
    stops, recoveries, cpu = zip(*runs, strict=True)
    print(f"  {title}")
    print(f"    until all have the order to stop      {spread(stops, digits=2)} s")
    print(f"    until all know that it has recovered  {spread(recoveries, digits=2)} s")
    print(f"    the controller's CPU time             {spread(cpu, digits=2)} s", flush=True)


async def measure(job, core, args):
    began = await job.connect(core)
    print(
        "  until the first group is ordered  {:.2f} s, CPU {:.2f} s".format(
            *await job.until_all_have_heard("form", began)
        )
    )
    await job.resume()
    await asyncio.sleep(3)
    gc.freeze()  # of the simulation, whose pauses would count as the controller's
    memory = job.controller.memory_info().rss >> 20
    _, cpu = job.clocks()
    await asyncio.sleep(args.seconds)
    print(f"  at one step a second, its share of the core  {(job.clocks()[1] - cpu) / args.seconds:.0%}")
    print(f"  its memory, over {args.seconds} s  {memory} to {job.controller.memory_info().rss >> 20} MiB")
    assert not any("fault" in stream.heard for stream in job.streams), "a false alarm"
    runs = {job.kill_rank: [], job.lose_host: []}
    for cause, results in runs.items():
        for _ in range(args.rounds):
            results.append(await job.recover(cause))
            await asyncio.sleep(2)
    show_recoveries("a rank is killed", runs[job.kill_rank])
    show_recoveries("a host is lost, and a spare takes its ranks", runs[job.lose_host])
    began = await job.connect(core)
    seconds, cpu = await job.until_all_have_heard("controller_restarted", began)
    print(f"  until a new controller has taken over  {seconds:.2f} s, CPU {cpu:.2f} s")
    await asyncio.sleep(2)
    assert not any("stop" in stream.heard for stream in job.streams), "the failover has disturbed the job"
    stops, _, cpu = zip(*runs[job.kill_rank], strict=True)
    print(f"the slowest stop after a kill: {against(max(stops), STOP_TARGET)}")
    print(f"the most CPU time in a recovery from one: {against(max(cpu), RECOVERY_TARGET)}")


async def over_grpc(args):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[1:] or cores)
    job = Job(args.hosts, args.rounds, args.sharded)
    print(f"{args.hosts:,} hosts with {args.hosts * RANKS_A_HOST:,} ranks; the controller has one core")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(job.close)
        for work in (job.obey(), job.send_heartbeats(), job.train()):
            stack.callback(asyncio.create_task(work).cancel)
        await measure(job, cores[0], args)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1024)
    parser.add_argument("--seconds", type=int, default=30, help="of training with no fault")
    parser.add_argument("--rounds", type=int, default=3, help="of each fault")
    parser.add_argument("--sharded", action="store_true", help="each rank has a part of its own, so all go back")
    asyncio.run(over_grpc(parser.parse_args()))


if __name__ == "__main__":
    main()
