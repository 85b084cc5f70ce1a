"""Where a job stands: the facts that the parts of the Dispatcher share. It decides nothing and gives no orders.

    JOINING -> GATHERING -> WORKING -> RELEASED -> PERSISTING -> ENDED
                  ^___________|
                     a fault

GATHERING is stop and clean: it lasts until every rank is Ready, with no group. WORKING is rebuild group,
repair, resume and training. A script that does not use the API stays in GATHERING all its life.
A job that cannot go on gathers once more, to save what its ranks hold, and PERSISTING waits for the disk.
"""

import enum

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.hosts import Hosts, Slot
from rankguard.supervisor.cluster.outbox import Outbox
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.detect.startup_wait import DEFAULT_ARRIVAL_SECONDS, StartupWait
from rankguard.supervisor.job.incident_history import IncidentRecorder
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.recovery_round import Goodput, RecoveryRound
from rankguard.supervisor.job.step_stats import StepTracker
from rankguard.supervisor.job.watchdog import Watchdog
from rankguard.supervisor.policy.remedies import DEFAULT_MAX_RESTARTS, Budget


class State(enum.Enum):
    JOINING = enum.auto()
    GATHERING = enum.auto()
    WORKING = enum.auto()
    RELEASED = enum.auto()
    PERSISTING = enum.auto()
    ENDED = enum.auto()


class JobState:
    def __init__(self, job: pb.JobSpec, hosts: Hosts, outbox: Outbox) -> None:
        self.job = job
        self.hosts = hosts
        self.out = outbox
        self.now = 0.0
        self.state = State.JOINING
        self.ranks: dict[int, Rank] = {}
        self.returned: set[int] = set()  # from the resilient function
        self.exited: set[int] = set()
        self.round = RecoveryRound((), 0, 0.0)
        self.startup_wait = StartupWait(DEFAULT_ARRIVAL_SECONDS, 0.0)
        self.watch = Watchdog(job, outbox)

        self.incident: pb.Incident | None = None
        self.incident_began: float | None = None
        self.device_faults: list[int] = []  # ranks, for the core to count by host
        self.restarts = 0
        self.budget = Budget()

        self.committed_steps = 0
        self.trained = False  # whether objects built outside the function may have changed
        self.goodput = Goodput()
        self.step_stats = StepTracker(outbox, self.goodput)
        self.incident_history = IncidentRecorder()

        self.released = False
        self.stop: PendingEnd | None = None  # asked for, and waiting for the commit vote
        self.ending: PendingEnd | None = None

    @property
    def generation(self) -> int:
        return self.out.generation

    @property
    def begun(self) -> bool:
        return self.goodput.begun

    @property
    def has_looped(self) -> bool:
        """Whether a loop of the job was seen, or its saved state. Until then, nothing is known of steps."""
        return self.budget.highest_commit > 0 or self.committed_steps > 0

    @property
    def knows_step(self) -> bool:
        """`begun` alone also holds once a function has returned without any loop."""
        return self.begun and (self.has_looped or not self.released)

    @property
    def is_ending(self) -> bool:
        return self.ending is not None or self.state in (State.RELEASED, State.ENDED)

    @property
    def arrival_seconds(self) -> float:
        return self.job.arrival_seconds if self.job.HasField("arrival_seconds") else DEFAULT_ARRIVAL_SECONDS

    @property
    def max_restarts(self) -> int:
        if self.job.HasField("max_restarts"):
            return self.job.max_restarts
        return DEFAULT_MAX_RESTARTS if self.job.uses_api else 0

    def configure(self, job: pb.JobSpec) -> None:
        self.job.CopyFrom(job)
        self.watch = Watchdog(self.job, self.out)

    def gather_ranks(self) -> None:
        for slot in self.hosts.slots:
            for number in slot.ranks:
                self.ranks[number] = Rank(number)
                self.ranks[number].move_to(slot.host.hello)
        self.state = State.GATHERING
        self.round = RecoveryRound(self.ranks, self.generation, self.now)

    def ranks_on(self, slot: Slot) -> list[Rank]:
        return [self.ranks[number] for number in slot.ranks]

    def note_halted(self, rank: Rank, passed: int) -> None:
        if rank.number in self.round.unhalted:
            self.round.unhalted.remove(rank.number)
            self.round.passed = max(self.round.passed, passed)
            self.trained |= passed > 0
