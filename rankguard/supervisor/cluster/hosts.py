"""The job's hosts: who may join, which ranks each gets, who waits as a spare, and who has fallen silent."""

import bisect
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import accumulate
from operator import attrgetter

from rankguard.faults.wording import count
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import CROWD, MAX_LOCAL_RANKS, MAX_RANKS, PROTOCOL, health_seconds

_VERSION = version("rankguard")
_LONGEST_LAG_SECONDS = 30.0
# What all hosts must agree on, and the user's word for it.
_AGREED = {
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
    heard: float
    store_port: int
    retiring: bool = False

    @cached_property
    def node(self) -> int | None:
        return self.hello.node if self.hello.HasField("node") else None

    def __str__(self) -> str:
        return f"{self.hello.host} ({self.hello.address}{'' if self.node is None else f', node {self.node}'})"


@dataclass(eq=False)
class Seat:
    index: int
    ranks: range
    host: Host  # the last, if it is vacant
    vacant_since: float | None = None

    @property
    def vacant(self) -> bool:
        return self.vacant_since is not None


class Hosts:
    def __init__(self, job: pb.JobSpec) -> None:
        self.seats: list[Seat] = []
        self.attached: dict[str, Host] = {}  # by agent, in the order of their arrival or of their taking a vacant seat
        self.launch = ""
        self.device_faults: Counter[str] = Counter()  # by agent, since a host that calls again is a new Host
        self._job = job
        self._seat_of: dict[str, Seat] = {}  # also of an agent that is lost, until another takes it

    @property
    def waiting(self) -> list[Host]:
        """Once the job runs, these are the spares."""
        return [host for agent, host in self.attached.items() if not self.seat_of(agent)]

    @property
    def vacancies(self) -> list[Seat]:
        return [seat for seat in self.seats if seat.vacant]

    def seat_of(self, agent: str) -> Seat | None:
        return seat if (seat := self._seat_of.get(agent)) and not seat.vacant else None

    def seat_with(self, rank: int) -> Seat | None:
        seat = self.seats[bisect.bisect(self.seats, rank, key=lambda seat: seat.ranks.start) - 1]
        return seat if rank in seat.ranks else None

    def speaker(self, rank: int) -> str | None:
        """The agent that has this rank, or else the buddy that has its state."""
        if (seat := self.seat_with(rank)) and seat.vacant:
            seat = self.seats[(seat.index + 1) % len(self.seats)]
        return seat.host.hello.agent if seat and not seat.vacant else None

    def depot(self, agent: str) -> pb.Endpoint:
        hello = self._seat_of[agent].host.hello
        return pb.Endpoint(address=hello.address, port=hello.depot_port)

    def silent(self, now: float) -> list[Host]:
        """A job's only host is never given up: no other is there to go on."""
        alone = len(self.seats) == 1 and len(self.attached) == 1
        limit = self._job.host_seconds
        if len(self.attached) > CROWD:
            # When most of a crowd seems late, it is the controller that is behind with its reading.
            lag = now - statistics.median_low(host.heard for host in self.attached.values())
            limit += min(max(0.0, lag - health_seconds(len(self.attached), limit)), _LONGEST_LAG_SECONDS)
        return [host for host in self.attached.values() if now - host.heard > limit and not alone]

    def contradiction(self, hello: pb.Hello) -> str | None:
        """Why this agent is not of this job."""
        if not (self.attached or self.seats):
            return None
        if hello.job.world_size != self._job.world_size:
            return (
                f"it counts {hello.job.world_size} ranks in the job, and the hosts that came before it "
                f"{self._job.world_size} (--worker_num, or --nnodes times --nproc_per_node)"
            )
        differs = (
            words for name, words in _AGREED.items() if attrgetter(name)(hello.job) != attrgetter(name)(self._job)
        )
        return next((f"it differs from the hosts that came before it in {words}" for words in differs), None)

    def lack_of_room(self, hello: pb.Hello) -> str | None:
        host, spares = Host(hello, 0.0, 0), max(self._job.spares, hello.job.spares)
        if hello.agent in self._seat_of:
            return None
        if rival := next((h for h in self.attached.values() if host.node is not None and h.node == host.node), None):
            return f"{rival} has --node_rank={host.node} already"
        if self.seats:
            if any(self._fits(host, seat) for seat in self.vacancies):
                return None
            if not any(hello.size == len(seat.ranks) for seat in self.seats):
                return f"it has {count(hello.size, 'rank')}, and no host of the job has that many"
            full = len(self.waiting) >= spares
            return f"all {self._job.world_size} ranks have a host, and --spares is {spares}" if full else None
        candidates = [*self.attached.values(), host]
        if len(candidates) - len(self._pick(candidates)) > spares:
            taken = sum(other.hello.size for other in self.attached.values())
            return f"it has {count(hello.size, 'rank')}, and {taken} of the job's {self._job.world_size} have a host"
        return None

    def attach(self, hello: pb.Hello, now: float) -> Host:
        self._job.spares = max(self._job.spares, hello.job.spares)
        host = self.attached[hello.agent] = Host(hello, now, hello.store_port)
        return host

    def detach(self, agent: str, now: float) -> Seat | None:
        del self.attached[agent]
        if seat := self.seat_of(agent):
            seat.vacant_since = now
        return seat

    def seat_all(self) -> bool:
        """Once those that have come make the job whole. Hosts with no index fill the gaps."""
        picked = self._pick(list(self.attached.values()))
        numbered = {host.node: host for host in picked if host.node is not None}
        if sum(host.hello.size for host in picked) < self._job.world_size:
            return False
        if len(picked) > 1 and self._job.spares and max(numbered, default=0) >= len(picked):
            return False  # a spare has come before a host that is meant to work
        others = (host for host in picked if host.node is None)
        ordered = [
            numbered.pop(at) if at in numbered else next(others, None) or numbered.pop(min(numbered))
            for at in range(len(picked))
        ]
        starts = accumulate((host.hello.size for host in ordered), initial=ordered[0].hello.first_rank)
        for index, (host, start) in enumerate(zip(ordered, starts, strict=False)):
            self._add_seat(Seat(index, range(start, start + host.hello.size), host))
        self.launch = ordered[0].hello.agent
        return True

    def restore(self, roster: pb.Roster, now: float) -> None:
        """Seats whose agents have not come back still look taken."""
        self.launch = roster.job
        for index, known in enumerate(roster.seats):
            hello = pb.Hello(agent=known.agent, host=known.host, address=known.depot.address, size=known.size)
            host = self.attached.get(known.agent) or Host(hello, now, 0)
            ranks = range(known.first_rank, known.first_rank + known.size)
            self._add_seat(Seat(index, ranks, host, now if known.vacant else None))

    def fill_vacancies(self) -> Iterator[Seat]:
        """A host that comes back, or has the seat's index, goes before a spare."""
        for seat in self.vacancies:
            if fitting := [host for host in self.waiting if self._fits(host, seat)]:
                last = seat.host.hello.agent
                host = min(fitting, key=lambda host: (host.hello.agent != last, host.node != seat.index))
                del self._seat_of[last]
                if host.hello.agent != last:
                    del self.device_faults[last]
                seat.host, seat.vacant_since, self._seat_of[host.hello.agent] = host, None, seat
                # The first that has a seat writes the shared logs, which should not change hands again.
                self.attached[host.hello.agent] = self.attached.pop(host.hello.agent)
                yield seat

    def has_spare_for(self, seat: Seat) -> bool:
        promised = sum(other.host.retiring and not other.vacant for other in self.seats)
        return sum(self._fits(host, seat) for host in self.waiting) > promised

    def roster(self, fresh: bool = False) -> pb.Roster:
        seated = [host.hello for agent, host in self.attached.items() if self.seat_of(agent)]
        scribes: dict[str, str] = {}
        for hello in (*seated, *(host.hello for host in self.waiting)):
            scribes.setdefault(hello.log_identity or hello.agent, hello.agent)
        seats = [
            pb.Seat(
                agent=(agent := seat.host.hello.agent),
                host=seat.host.hello.host,
                depot=self.depot(agent),
                first_rank=seat.ranks.start,
                size=len(seat.ranks),
                vacant=seat.vacant,
            )
            for seat in self.seats
        ]
        return pb.Roster(
            job=self.launch,
            seats=seats,
            senior=seated[0].agent if seated else "",
            scribes=scribes.values(),
            one_log_folder=len({hello.log_identity or hello.agent for hello in seated}) == 1,
            fresh=fresh,
        )

    def roll(self) -> str:
        """Who has come and who is missing, before the job starts."""
        picked = self._pick(list(self.attached.values()))
        came = ", ".join(f"{host} with {host.hello.size}" for host in picked[:12]) + ", ..." * (len(picked) > 12)
        lacking = self._job.world_size - sum(host.hello.size for host in picked)
        nodes, sizes = {host.node for host in picked}, {host.hello.size for host in picked}
        missing = f"{count(lacking, 'rank')} of {self._job.world_size}"
        if (
            None not in nodes and len(sizes) == 1 and (len(picked) > 1 or lacking <= min(sizes))
        ):  # else sizes are unknown
            absent = [str(node) for node in range(-(-self._job.world_size // min(sizes))) if node not in nodes]
            missing = f"node {', '.join(absent[:12])}{', ...' * (len(absent) > 12)}" + f" ({missing})" * bool(lacking)
        return f"came: {came}; missing: {missing}"

    def _add_seat(self, seat: Seat) -> None:
        self.seats.append(seat)
        self._seat_of[seat.host.hello.agent] = seat

    def _pick(self, candidates: list[Host]) -> list[Host]:
        """Those that get ranks: by their index, then the controller's host, then in the order of arrival."""
        picked, room = [], self._job.world_size
        for host in sorted(candidates, key=lambda h: (h.node is None, h.node or 0, not h.hello.runs_controller)):
            if host.hello.size <= room:
                picked.append(host)
                room -= host.hello.size
        return picked

    def _fits(self, host: Host, seat: Seat) -> bool:
        own = self._seat_of.get(host.hello.agent, seat)
        return own is seat and host.hello.size == len(seat.ranks)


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
