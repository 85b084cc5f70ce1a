"""Measures the real controller of a large job, with simulated agents over gRPC on loopback."""

import argparse
import asyncio
import os
import secrets
import subprocess
import sys
import time

import grpc
import psutil
from scale_messages import COMMIT_INDEX, HOST_TIMEOUT, KILLED, KILLED_RANK, answers, hello

from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import CHANNEL_OPTIONS
from rankguard.proto.constants import health_seconds
from rankguard.proto.control_pb2_grpc import ControllerStub
from rankguard.proto.security.keys import KEYS_VARIABLE, NAME, derive_keys
from rankguard.proto.security.token import authorization


class Agent:
    """Sends what a real agent would, with one step a second."""

    def __init__(self, node, size, hosts, port, keys):
        self.ranks = range(node * size, (node + 1) * size)
        self._hosts = hosts
        credentials = grpc.ssl_channel_credentials(keys.controller.authority.encode())
        options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", NAME)]
        self._channel = grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials, options)
        self.outbox = asyncio.Queue()
        self.heard = {}
        self._began = None
        self._generation = 0
        self.outbox.put_nowait(hello(node, size, hosts))
        self._call = ControllerStub(self._channel).Attach(metadata=[authorization(keys.call_key)])
        self._tasks = [asyncio.create_task(work) for work in (self._send(), self._listen(), self._report_health())]

    @property
    def steps(self):
        return int(time.monotonic() - self._began) if self._began else 0

    async def close(self):
        for task in self._tasks:
            task.cancel()
        await self._channel.close()

    async def _send(self):
        while True:
            await self._call.write(await self.outbox.get())

    async def _listen(self):
        commit_index = 0
        async for order in self._call:
            self.heard[order.notice.event or order.WhichOneof("body")] = time.monotonic()
            if order.HasField("form") and not self._began:
                self._began = time.monotonic()
            if order.HasField("stop"):
                commit_index = COMMIT_INDEX
            self._generation = max(self._generation, order.generation)
            for answer in answers(order, self.ranks, commit_index):
                self.outbox.put_nowait(answer)
            if order.HasField("refusal"):
                sys.exit(order.refusal.reason)

    async def _report_health(self):
        period = health_seconds(self._hosts, HOST_TIMEOUT)
        heartbeat = 0
        reported = 0
        await asyncio.sleep(period * self.ranks.start / (len(self.ranks) * self._hosts))
        while True:
            heartbeat += 1
            steps = self.steps
            done = [pb.StepReport(step=step) for step in range(reported, steps)]
            reported = steps
            health = {
                "generation": self._generation,
                "step": reported,
                "commit_index": reported + 1,
                "warm_steps": reported,
            }
            healths = [pb.Health(rank=r, heartbeat=heartbeat, phase=pb.STEP, steps=done, **health) for r in self.ranks]
            self.outbox.put_nowait(pb.AgentMessage(health=pb.HealthBatch(ranks=healths if self._began else [])))
            await asyncio.sleep(period)


async def until_all_have_heard(agents, what, since):
    while not all(agent.heard.get(what, 0) > since for agent in agents):
        if time.monotonic() - since > 300:
            sys.exit(f"not all agents have heard {what!r} after 300 s")
        await asyncio.sleep(0.05)
    return max(agent.heard[what] for agent in agents) - since


async def over_grpc(hosts, seconds, size=8):
    token = secrets.token_hex()
    cores = sorted(os.sched_getaffinity(0))
    keys = derive_keys(token)
    command = [sys.executable, "-m", "rankguard.supervisor", "127.0.0.1:0", "", ""]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"RANKGUARD_TOKEN": token, KEYS_VARIABLE: keys.to_json()},
        preexec_fn=lambda: os.sched_setaffinity(0, cores[:1]),
    ) as process:
        os.sched_setaffinity(0, cores[1:] or cores)
        controller = psutil.Process(process.pid)
        port = int(process.stdout.readline())
        began = time.monotonic()
        agents = []
        try:
            for node in range(hosts):
                agents.append(Agent(node, size, hosts, port, keys))
                await asyncio.sleep(0.002)
            print(f"{hosts:,} agents with {hosts * size:,} ranks; the controller has one core")
            formed = await until_all_have_heard(agents, "form", began)
            print(f"  from the first call until a group forms  {formed:.1f} s")
            await asyncio.sleep(10)
            memory = [controller.memory_info().rss >> 20]
            cpu = sum(controller.cpu_times()[:2])
            for _ in range(2):
                await asyncio.sleep(seconds / 2)
                memory.append(controller.memory_info().rss >> 20)
            print(f"  at one step a second, share of the core  {(sum(controller.cpu_times()[:2]) - cpu) / seconds:.0%}")
            print(f"  memory, over {seconds} s                        {', '.join(map(str, memory))} MiB")
            assert not any("fault" in agent.heard for agent in agents), "a false alarm"
            agents[0].outbox.put_nowait(pb.AgentMessage(report=pb.Report(rank=KILLED_RANK, exited=KILLED)))
            began = time.monotonic()
            stop = await until_all_have_heard(agents, "stop", began)
            print(f"  from a kill until all have the stop      {stop:.2f} s  (target: at most 1)")
            recovered = await until_all_have_heard(agents, "recovered", began)
            print(f"  until all know that it has recovered     {recovered:.1f} s")
        finally:
            process.kill()
            await asyncio.gather(*(agent.close() for agent in agents))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1024)
    parser.add_argument("--seconds", type=int, default=60)
    args = parser.parse_args()
    asyncio.run(over_grpc(args.hosts, args.seconds))


if __name__ == "__main__":
    main()
