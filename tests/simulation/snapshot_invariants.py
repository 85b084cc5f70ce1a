"""The invariants of the snapshots in the hosts' memory. They are checked whenever a host takes or drops one."""

from collections import Counter, defaultdict

from simulation import ground_truth
from simulation.invariants import Violation
from simulation.model.state import step_at

from rankguard.proto.constants import generation_of, snapshot_id

TWO_SNAPSHOTS = "a host holds at most two snapshots of a rank"
OUTLASTS_A_HOST = "some snapshot outlasts the loss of any one host, within two periods of the training"


class SnapshotChecker:
    def __init__(self, job):
        self._job = job
        self._hosts = []  # the agents that had the slots at the last check
        self._outlasting = None  # the commit index of a snapshot that would outlast any of those
        self._not_replicated = False  # a copy for the buddy has failed, since the last snapshot was begun
        self._taken = None  # that snapshot's id

    def note_gone_back(self):
        self._outlasting = None

    def note_not_replicated(self):
        self._not_replicated = True

    def note_taken(self, agent, snapshot):
        """From the second of a generation on, the one before it must outlast any host. That bounds the steps redone."""
        self.check(agent)
        if snapshot.id == self._taken:
            return
        period = self._job.config.snapshot_steps
        follows = snapshot.id > snapshot_id(generation_of(snapshot.id), 1) and self._taken == snapshot.id - 1
        if period and follows and self._hosts and not self._not_replicated:
            self._job.seen["bound on redone steps"] += 1
            saved = max(self._outlasting or 0, ground_truth.newest_checkpoint(self._job))
            if not saved or snapshot.step - step_at(saved) > period:
                raise Violation(OUTLASTS_A_HOST, f"step {snapshot.step} is taken, and only commit {saved} is safe")
        self._taken = snapshot.id
        self._not_replicated = False

    def check(self, agent):
        self._check_count(agent)
        slots = agent.placement.membership.slots
        hosts = [self._job.agents[slot.agent] for slot in slots]
        if (
            len(hosts) < 2
            or not all(host.alive and host.placement.membership.slots == slots for host in hosts)
            or any(slot.vacant for slot in slots)
        ):
            hosts = []
        before = self._outlasting if hosts == self._hosts else None
        self._hosts = hosts
        self._outlasting = self._newest_on_two(hosts)
        if before and not self._outlasting and ground_truth.newest_checkpoint(self._job) < before:
            raise Violation(OUTLASTS_A_HOST, f"{agent.name} drops commit {before}, and no other is safe")

    def _check_count(self, agent):
        ids = defaultdict(set)  # by rank
        for snapshot in agent.snapshots.in_memory():
            for rank in snapshot.regions:
                ids[rank].add(snapshot.id)
        for rank, held in ids.items():
            if len(held) > 2:
                raise Violation(TWO_SNAPSHOTS, f"{agent.name} holds {len(held)} of rank {rank}")

    def _newest_on_two(self, hosts):
        """The commit index of the newest snapshot that has each rank file on two hosts."""
        holders = defaultdict(Counter)
        for host in hosts:
            store = host.snapshots.store
            for snapshot in (*store.own.values(), *store.replicas.values()):
                holders[snapshot.id, snapshot.commit_index].update(snapshot.regions.keys())
        twice = Counter(dict.fromkeys(range(self._job.config.world_size), 2))
        return max((commit_index for (_, commit_index), counts in holders.items() if counts >= twice), default=None)
