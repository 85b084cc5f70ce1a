"""A large job's hosts around the controller's core, with no network. Each method plays one event to its end."""

import json
from collections import Counter, deque

from simulation.large.host import COMMIT_INDEX, SNAPSHOT_COMMIT, LargeHost, job_spec

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.core import Core


class LargeJob:
    def __init__(self, hosts, size, sharded=False, spares=0, in_core=lambda work: work()):
        """`in_core` runs each piece of the controller's work, and may measure it."""
        spec = job_spec(hosts, size, spares)
        self.hosts = [LargeHost(node, size, spec, sharded) for node in range(hosts + spares)]
        self.traffic = Counter()
        self.events = []  # each with its fields
        self._in_core = in_core
        self._core = Core()
        self._now = 0.0
        self._connected = {}  # by agent
        self._inbox = deque()

    def start(self):
        for host in self.hosts:
            self.connect(host)
        self._recover(commit_index=0)

    def kill_rank(self, commit_index=COMMIT_INDEX):
        self.hosts[-2].kill(self.hosts[-2].ranks[-1])
        self._recover(commit_index)

    def kill_only_holder(self):
        """In a sharded job."""
        self.kill_rank(SNAPSHOT_COMMIT)

    def kill_all_ranks(self):
        for host in self.hosts:
            for rank in host.ranks:
                host.kill(rank)
        self._recover(SNAPSHOT_COMMIT)

    def lose_host(self, node=7):
        """A spare must be there."""
        self._disconnect(self.hosts[node])
        self._recover(COMMIT_INDEX)

    def lose_rack(self):
        """Twenty hosts fall silent."""
        for host in self.hosts[10:30]:
            del self._connected[host.name]
        for _ in range(3):
            self.wait(1)
        self._recover(COMMIT_INDEX)

    def lose_host_for_good(self):
        self._disconnect(self.hosts[7])
        self.wait(1)
        self.wait(61)
        assert self.hosts[0].last["end"].end.saved.commit_index == COMMIT_INDEX

    def lose_controller(self, with_nodes=()):
        self._core = Core()
        lost = [self.hosts[node] for node in with_nodes]
        hosts = [host for host in self._connected.values() if host not in lost]
        self._connected = {}
        for host in hosts:
            self.connect(host)
        self.wait(5 if with_nodes else 0)
        assert all(host.last.pop("controller_restarted") for host in hosts)

    def train(self):
        for host in self.hosts:
            host.step += 1
        self.wait(1)

    def wait(self, seconds):
        self._settle()
        self._now += seconds
        for host in self._connected.values():
            host.send_heartbeat()
        self._settle()
        self._decide(lambda: self._core.tick(self._now))
        self._settle()

    def connect(self, host):
        host.connect(lambda message: self._inbox.append((host, message)))

    def _disconnect(self, host):
        del self._connected[host.name]
        self._inbox.append((host, pb.AgentMessage(left=pb.Left(reason="has closed its connection"))))

    def _recover(self, commit_index):
        """It needs no heartbeat and no tick."""
        self._settle()
        working = [host for host in self._connected.values() if host.ranks]
        assert {host.last["form"].form.commit_index for host in working} == {commit_index}
        assert {host.last["form"].generation for host in working} == {self._core.job.generation}
        for host in working:
            host.resume()
        self._settle()
        assert self._core.describe(0).state == "training"

    def _settle(self):
        while self._inbox:
            host, message = self._inbox.popleft()
            if message.HasField("hello"):
                self._connected[host.name] = host
            self.traffic.update({"messages in": 1, "bytes in": message.ByteSize()})
            self._decide(lambda host=host, message=message: self._core.handle(message, self._now, host.name))

    def _decide(self, take_orders):
        def work():
            orders = take_orders()
            return orders, [delivery for order in orders for delivery in self._core.deliveries(order)]

        orders, deliveries = self._in_core(work)
        notices = (order.notice for order in orders if order.HasField("notice"))
        self.events += [(notice.event, json.loads(notice.fields_json)) for notice in notices]
        for agents, order in deliveries:
            hosts = [self._connected[agent] for agent in agents or self._connected if agent in self._connected]
            self.traffic.update({"orders out": len(hosts), "bytes out": len(hosts) * order.ByteSize()})
            for host in hosts:
                host.obey(order)


# What a job must be like for each event. All but the start follow a start and a step.
EVENTS = {
    "the start": (LargeJob.start, {}),
    "a step": (LargeJob.train, {}),
    "a rank's recovery": (LargeJob.kill_rank, {}),
    "a host's loss, with a spare": (LargeJob.lose_host, {"spares": 1}),
    "the loss of 20 hosts, with spares": (LargeJob.lose_rack, {"spares": 20}),
    "going back to a snapshot": (LargeJob.kill_only_holder, {"sharded": True}),
    "the death of all ranks": (LargeJob.kill_all_ranks, {}),
    "the controller's failover": (LargeJob.lose_controller, {}),
    "the last save, with a host lost": (LargeJob.lose_host_for_good, {}),
}


def play(event, hosts, size, in_core):
    """Returns the traffic of that event alone. Only its work goes through `in_core`."""
    action, settings = EVENTS[event]
    has_begun = False
    job = LargeJob(hosts, size, in_core=lambda work: in_core(work) if has_begun else work(), **settings)
    if action is not LargeJob.start:
        job.start()
        job.train()
        job.traffic.clear()
    has_begun = True
    action(job)
    return job.traffic
