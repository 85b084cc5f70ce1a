"""The job's hosts: who may join, which ranks each gets, who waits as a spare, and who has fallen silent."""

import bisect
import math
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import accumulate
from operator import attrgetter

from rankguard.faults.phrases import count
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import MANY_HOSTS, MAX_LOCAL_RANKS, MAX_RANKS, PROTOCOL, health_seconds
from rankguard.proto.membership import size_runs, slot_sizes

_VERSION = version("rankguard")
_LONGEST_LAG_SECONDS = 30.0
_MOST_LISTED = 12
_UNKNOWN = "unknown"  # a host that was lost with all that knew of it
# What all hosts must agree on, and the user's word for it.
_MUST_AGREE = {
    "run_id": "--rdzv_id",
    "modes": "the fault modes",
    "named_folder": "whether there is a --checkpoint_dir",
    **{f"schedule.snapshot{end}": "--snapshot_every" for end in ("s", "_steps", "_seconds")},
    **{f"schedule.checkpoint_{end}": "--checkpoint_every" for end in ("steps", "seconds", "auto")},
    "resume_from": "whether there is a --resume_from",
    "schedule.skip_steps": "--skip_steps",
    "schedule.restart_epoch": "--restart_epoch",
    **{f"schedule.audit_{end}": "--audit_every" for end in ("steps", "seconds", "auto")},
    "schedule.spike_factor": "--spike_factor",
    "schedule": "what is saved when",
    "max_restarts": "--max_restarts",
    "max_skipped_batches": "--max_skipped_batches",
}


@dataclass(eq=False)
class Host:
    hello: pb.Hello
    heard_at: float = 0.0
    store_port: int = 0
    retiring: bool = False

    @cached_property
    def node(self) -> int | None:
        return self.hello.node if self.hello.HasField("node") else None

    @cached_property
    def agent(self) -> str:
        return self.hello.agent

    @property
    def log_folder(self) -> str:
        return self.hello.log_identity or self.agent

    def __str__(self) -> str:
        node = "" if self.node is None else f", node {self.node}"
        return f"{self.hello.host} ({self.hello.address}{node})"


@dataclass(eq=False)
class Slot:
    """One host's share of the ranks. The host of the next slot is its buddy."""

    index: int
    ranks: range
    host: Host  # the last, if it is vacant
    vacant_since: float | None = None
    has_lost_host: bool = False

    @property
    def vacant(self) -> bool:
        return self.vacant_since is not None

    def vacate(self, now: float) -> None:
        self.vacant_since = now
        self.has_lost_host = True

    def as_message(self) -> pb.HostSlot:
        hello = self.host.hello
        return pb.HostSlot(
            index=self.index,
            agent=hello.agent,
            host=hello.host,
            snapshot_server=pb.Endpoint(address=hello.address, port=hello.snapshot_server_port),
            first_rank=self.ranks.start,
            size=len(self.ranks),
            vacant=self.vacant,
            has_lost_host=self.has_lost_host,
        )


class Hosts:
    def __init__(self, spec: pb.JobSpec) -> None:
        self.slots: list[Slot] = []
        self.attached: dict[str, Host] = {}  # by agent, in the order of their arrival or of their taking a vacant slot
        self.launch_id = ""
        self.device_faults: Counter[str] = Counter()  # by agent, since a host that calls again is a new Host
        self._spec = spec
        self._slot_of: dict[str, Slot] = {}  # also of an agent that is lost, until another takes it
        # These three sum up the attached hosts, so that an arrival need not look at each.
        self._offered_ranks = 0
        self._by_node: dict[int, Host] = {}
        self._log_folders: Counter[str] = Counter()

    @property
    def are_many(self) -> bool:
        return len(self.attached) > MANY_HOSTS

    @property
    def oldest_agent(self) -> str:
        """Of those that have ranks, once there are any."""
        return next((agent for agent in self.attached if not self.slots or self.slot_of(agent)), "")

    @property
    def waiting(self) -> list[Host]:
        """Once the job runs, these are the spares."""
        return [host for agent, host in self.attached.items() if not self.slot_of(agent)]

    @property
    def vacant_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.vacant]

    def slot_of(self, agent: str) -> Slot | None:
        return slot if (slot := self._slot_of.get(agent)) and not slot.vacant else None

    def slot_with(self, rank: int) -> Slot | None:
        slot = self.slots[bisect.bisect(self.slots, rank, key=lambda slot: slot.ranks.start) - 1]
        return slot if rank in slot.ranks else None

    def agent_for(self, rank: int) -> str | None:
        """The agent that has this rank, or else the buddy that has its state."""
        if (slot := self.slot_with(rank)) and slot.vacant:
            slot = self.slots[(slot.index + 1) % len(self.slots)]
        return slot.host.agent if slot and not slot.vacant else None

    def snapshot_server(self, agent: str) -> pb.Endpoint:
        hello = self._slot_of[agent].host.hello
        return pb.Endpoint(address=hello.address, port=hello.snapshot_server_port)

    def silent(self, now: float) -> list[Host]:
        """A job's only host is never given up: no other is there to go on."""
        alone = len(self.slots) == 1 and len(self.attached) == 1
        limit = self._spec.host_seconds
        if self.are_many:
            # When most of many hosts seem late, it is the controller that is behind with its reading.
            lag = now - statistics.median_low(host.heard_at for host in self.attached.values())
            limit += min(max(0.0, lag - health_seconds(len(self.attached), limit)), _LONGEST_LAG_SECONDS)
        return [host for host in self.attached.values() if now - host.heard_at > limit and not alone]

    def mismatch(self, hello: pb.Hello) -> str | None:
        """Why this agent is not of this job."""
        if not (self.attached or self.slots):
            return None
        if hello.job.world_size != self._spec.world_size:
            return (
                f"it counts {hello.job.world_size} ranks in the job, and the hosts that came before it "
                f"{self._spec.world_size} (--worker_num, or --nnodes times --nproc_per_node)"
            )
        for name, words in _MUST_AGREE.items():
            if attrgetter(name)(hello.job) != attrgetter(name)(self._spec):
                return f"it differs from the hosts that came before it in {words}"
        return None

    def has_node_of(self, hello: pb.Hello) -> bool:
        return hello.HasField("node") and hello.node in self._by_node

    def lack_of_room(self, hello: pb.Hello) -> str | None:
        """Why this agent can neither take ranks nor wait as a spare."""
        host = Host(hello)
        spares = max(self._spec.spares, hello.job.spares)
        if hello.agent in self._slot_of:
            return None
        if host.node is not None and (other := self._by_node.get(host.node)):
            return f"{other} has --node_rank={host.node} already"
        if self.slots:
            if any(self._fits(host, slot) for slot in self.vacant_slots):
                return None
            if not any(hello.size == len(slot.ranks) for slot in self.slots):
                return f"it has {count(hello.size, 'rank')}, and no host of the job has that many"
            full = len(self.waiting) >= spares
            return f"all {self._spec.world_size} ranks have a host, and --spares is {spares}" if full else None
        taken = self._offered_ranks
        if taken + hello.size <= self._spec.world_size:
            return None
        candidates = [*self.attached.values(), host]
        if len(candidates) - len(self._pick_working(candidates)) > spares:
            return f"it has {count(hello.size, 'rank')}, and {taken} of the job's {self._spec.world_size} have a host"
        return None

    def attach(self, hello: pb.Hello, now: float) -> Host:
        self._spec.spares = max(self._spec.spares, hello.job.spares)
        host = Host(hello, now, hello.store_port)
        if earlier := self.attached.get(host.agent):
            self._subtract(earlier)
        self.attached[host.agent] = host
        self._offered_ranks += hello.size
        self._log_folders[host.log_folder] += 1
        if host.node is not None:
            self._by_node[host.node] = host
        return host

    def detach(self, agent: str, now: float) -> Slot | None:
        self._subtract(self.attached.pop(agent))
        if slot := self.slot_of(agent):
            slot.vacate(now)
        return slot

    def shares_log_folder(self, host: Host) -> bool:
        return self._log_folders[host.log_folder] > 1

    def assign_slots(self) -> bool:
        """Once those that have come make the job whole. Hosts with no index fill the gaps."""
        if self._offered_ranks < self._spec.world_size:
            return False
        picked = self._pick_working(list(self.attached.values()))
        numbered = {host.node: host for host in picked if host.node is not None}
        if sum(host.hello.size for host in picked) < self._spec.world_size:
            return False
        if len(picked) > 1 and self._spec.spares and max(numbered, default=0) >= len(picked):
            return False  # a spare has come before a host that is meant to work
        unnumbered = (host for host in picked if host.node is None)
        ordered = []
        for index in range(len(picked)):
            if index in numbered:
                ordered.append(numbered.pop(index))
            else:
                ordered.append(next(unnumbered, None) or numbered.pop(min(numbered)))
        starts = accumulate((host.hello.size for host in ordered), initial=ordered[0].hello.first_rank)
        for index, (host, start) in enumerate(zip(ordered, starts, strict=False)):
            self._add_slot(Slot(index, range(start, start + host.hello.size), host))
        self.launch_id = ordered[0].hello.agent
        return True

    def restore(self, membership: pb.Membership, slots: Mapping[int, pb.HostSlot], now: float) -> None:
        """`slots` are those that any host has told of. The ones whose agents have not come back still look taken."""
        self.launch_id = membership.job
        start = 0
        for index, size in enumerate(slot_sizes(membership)):
            known = slots.get(index) or pb.HostSlot(agent=f"{_UNKNOWN} {index}", host=_UNKNOWN, first_rank=start)
            hello = pb.Hello(agent=known.agent, host=known.host, address=known.snapshot_server.address, size=size)
            host = self.attached.get(known.agent) or Host(hello, now)
            start = known.first_rank + size
            ranks = range(known.first_rank, start)
            self._add_slot(Slot(index, ranks, host, now if known.vacant else None, known.has_lost_host))

    def reclaim_slot(self, hello: pb.Hello) -> bool:
        """For a host that has had ranks. Says whether those still wait for it."""
        if slot := self._slot_of.get(hello.agent):
            return slot.vacant
        # A slot of which no host could tell has never changed hands, so it is its first holder's.
        slot = self.slot_with(min(hello.failover_record.ranks)) if self.slots else None
        if not (slot and slot.vacant and slot.host.agent == f"{_UNKNOWN} {slot.index}"):
            return False
        self._slot_of[hello.agent] = self._slot_of.pop(slot.host.agent)
        slot.host = Host(hello)
        return True

    def fill_vacant_slots(self) -> list[Slot]:
        """A host that comes back, or has the slot's index, goes before a spare."""
        filled = []
        for slot in self.vacant_slots:
            if fitting := [host for host in self.waiting if self._fits(host, slot)]:
                last = slot.host.hello.agent
                self._fill(slot, min(fitting, key=lambda host: (host.hello.agent != last, host.node != slot.index)))
                filled.append(slot)
        return filled

    def has_spare_for(self, slot: Slot) -> bool:
        promised = sum(other.host.retiring and not other.vacant for other in self.slots)
        return sum(self._fits(host, slot) for host in self.waiting) > promised

    def membership(self, fresh: bool = False) -> pb.Membership:
        assigned = [host for agent, host in self.attached.items() if self.slot_of(agent)]
        log_writers: dict[str, str] = {}
        for host in (*assigned, *self.waiting):
            log_writers.setdefault(host.log_folder, host.agent)
        return pb.Membership(
            job=self.launch_id,
            slots=[slot.as_message() for slot in self.slots],
            slot_count=len(self.slots),
            sizes=size_runs(len(slot.ranks) for slot in self.slots),
            oldest_agent=assigned[0].agent if assigned else "",
            log_writers=log_writers.values(),
            one_log_folder=len({host.log_folder for host in assigned}) == 1,
            fresh=fresh,
        )

    def arrivals(self) -> str:
        """Who has come and who is missing, before the job starts."""
        picked = self._pick_working(list(self.attached.values()))
        came = _first_few([f"{host} with {host.hello.size}" for host in picked])
        return f"came: {came}; missing: {self._missing(picked)}"

    def _missing(self, picked: list[Host]) -> str:
        world_size = self._spec.world_size
        lacking = world_size - sum(host.hello.size for host in picked)
        ranks = f"{count(lacking, 'rank')} of {world_size}"
        nodes = {host.node for host in picked}
        sizes = {host.hello.size for host in picked}
        # Nodes can be named only if all have an index, and there is reason to think that all are of one size.
        if None in nodes or len(sizes) != 1 or (len(picked) == 1 and lacking > min(sizes)):
            return ranks
        absent = _first_few([str(node) for node in range(math.ceil(world_size / min(sizes))) if node not in nodes])
        return f"node {absent} ({ranks})" if lacking else f"node {absent}"

    def _fill(self, slot: Slot, host: Host) -> None:
        last = slot.host.hello.agent
        agent = host.hello.agent
        del self._slot_of[last]
        if agent != last:
            del self.device_faults[last]
        slot.host = host
        slot.vacant_since = None
        self._slot_of[agent] = slot
        # It goes last, since the first that has a slot writes the shared logs, and should go on doing so.
        self.attached[agent] = self.attached.pop(agent)

    def _subtract(self, host: Host) -> None:
        self._offered_ranks -= host.hello.size
        self._log_folders[host.log_folder] -= 1
        if host.node is not None and self._by_node.get(host.node) is host:
            del self._by_node[host.node]

    def _add_slot(self, slot: Slot) -> None:
        self.slots.append(slot)
        self._slot_of[slot.host.hello.agent] = slot

    def _pick_working(self, candidates: list[Host]) -> list[Host]:
        """Those that get ranks: by their index, then the controller's host, then in the order of arrival."""
        picked = []
        room = self._spec.world_size
        for host in sorted(candidates, key=lambda h: (h.node is None, h.node or 0, not h.hello.runs_controller)):
            if host.hello.size <= room:
                picked.append(host)
                room -= host.hello.size
        return picked

    def _fits(self, host: Host, slot: Slot) -> bool:
        own = self._slot_of.get(host.hello.agent, slot)
        return own is slot and host.hello.size == len(slot.ranks)


def _first_few(words: list[str]) -> str:
    if len(words) > _MOST_LISTED:
        words = [*words[:_MOST_LISTED], "..."]
    return ", ".join(words)


def incompatibility(hello: pb.Hello) -> str | None:
    """Why this controller can serve that agent in no job."""
    if hello.protocol != PROTOCOL:
        return (
            f"its rankguard {hello.version or '(unknown)'} speaks protocol {hello.protocol}, and the controller's "
            f"{_VERSION} speaks protocol {PROTOCOL}; install the same version on all hosts"
        )
    if not (0 < hello.size <= min(hello.job.world_size, MAX_LOCAL_RANKS) and hello.job.world_size <= MAX_RANKS):
        return f"it has {hello.size} of {hello.job.world_size} ranks; the limits are {MAX_LOCAL_RANKS} of {MAX_RANKS}"
    return None
