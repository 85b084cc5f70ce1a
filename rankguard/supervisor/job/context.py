"""The facts about the job that the handlers share. It gives no orders."""

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.hosts import Hosts, Slot
from rankguard.supervisor.cluster.outbox import Outbox
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.cluster.reconnects import Reconnects
from rankguard.supervisor.detect.startup_wait import DEFAULT_ARRIVAL_SECONDS, StartupWait
from rankguard.supervisor.job.exactness import Exactness
from rankguard.supervisor.job.goodput import Goodput
from rankguard.supervisor.job.incident_history import IncidentRecorder
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.periodic_checks import PeriodicChecks
from rankguard.supervisor.job.recovery_round import RecoveryRound
from rankguard.supervisor.job.state_machine import BEFORE_GROUP, WITH_GROUP, JobState, JobStateMachine, JobTrigger
from rankguard.supervisor.job.step_stats import StepTracker
from rankguard.supervisor.policy.remedies import DEFAULT_MAX_RESTARTS, RetryBudget

_WAITING_FOR_RANKS = (
    *BEFORE_GROUP,
    JobState.RUNNING_WITHOUT_API,
    JobState.STOPPING_TO_SAVE,
    JobState.COLLECTING_TO_SAVE,
)


class JobContext:
    def __init__(self) -> None:
        self._machine = JobStateMachine()
        self.now = 0.0
        self.spec = pb.JobSpec()
        self.outbox = Outbox()
        self.hosts = Hosts(self.spec)
        self.reconnects = Reconnects(0.0)  # while TAKING_OVER

        self.ranks: dict[int, Rank] = {}
        self.returned: set[int] = set()  # from the resilient function
        self.exited: set[int] = set()
        self.round = RecoveryRound((), 0, 0.0)
        self.startup_wait = StartupWait(DEFAULT_ARRIVAL_SECONDS, 0.0)
        self.periodic_checks = PeriodicChecks(self.spec, self.outbox)

        self.incident: pb.Incident | None = None
        self.incident_began: float | None = None
        self.device_faults: list[int] = []  # ranks whose fault has yet to be counted against their host
        self.restarts = 0  # of a script without the API
        self.budget = RetryBudget()

        self.committed_steps = 0
        self.trained = False  # whether objects built outside the function may have changed
        self.goodput = Goodput()
        self.step_stats = StepTracker(self.outbox, self.goodput)
        self.incident_history = IncidentRecorder()
        self.exactness = Exactness()
        self.untested_torch = ""  # the warning, which a verdict repeats
        self.infos_shown: set[int] = set()  # the digests of their texts

        self.was_released = False  # it stays true in the states after RELEASED
        self.requested_stop: PendingEnd | None = None  # waits for the next commit vote
        self.pending_end: PendingEnd | None = None  # how the job ends once it has saved

    @property
    def state(self) -> JobState:
        return self._machine.state

    def fire(self, trigger: JobTrigger) -> None:
        self._machine.fire(trigger)

    @property
    def has_group(self) -> bool:
        return self.state in WITH_GROUP

    @property
    def waits_for_ranks(self) -> bool:
        """For their reports, so processes may be started and replaced. A script without the API never reports."""
        return self.state in _WAITING_FOR_RANKS

    @property
    def is_ending(self) -> bool:
        return self.pending_end is not None or self.state in (JobState.RELEASED, JobState.ENDED)

    @property
    def generation(self) -> int:
        return self.outbox.generation

    @property
    def training_began(self) -> bool:
        return self.goodput.has_begun

    @property
    def has_looped(self) -> bool:
        """Whether a loop of the job was seen, or its saved state. Until then, nothing is known of steps."""
        return self.budget.highest_commit > 0 or self.committed_steps > 0

    @property
    def knows_step(self) -> bool:
        """`training_began` alone also holds once a function has returned without any loop."""
        return self.training_began and (self.has_looped or not self.was_released)

    @property
    def arrival_seconds(self) -> float:
        return self.spec.arrival_seconds if self.spec.HasField("arrival_seconds") else DEFAULT_ARRIVAL_SECONDS

    @property
    def max_restarts(self) -> int:
        if self.spec.HasField("max_restarts"):
            return self.spec.max_restarts
        return DEFAULT_MAX_RESTARTS if self.spec.uses_api else 0

    def configure(self, spec: pb.JobSpec) -> None:
        self.spec.CopyFrom(spec)
        self.periodic_checks = PeriodicChecks(self.spec, self.outbox)

    def set_uses_api(self, uses_api: bool) -> None:
        """The launcher's guess from the script's source stands until the ranks show otherwise."""
        self.spec.uses_api = uses_api
        if uses_api and self.state is JobState.RUNNING_WITHOUT_API:
            self.fire(JobTrigger.API_CALLED)
        elif not uses_api and self.state is JobState.COLLECTING_REPORTS:
            self.fire(JobTrigger.API_NOT_USED)

    def create_ranks(self) -> None:
        for slot in self.hosts.slots:
            for number in slot.ranks:
                self.ranks[number] = Rank(number)
                self.ranks[number].move_to(slot.host.hello)
        self.open_round()

    def ranks_on(self, slot: Slot) -> list[Rank]:
        return [self.ranks[number] for number in slot.ranks]

    def culprit_ranks(self) -> set[int]:
        ranks = {symptom.incident().rank for symptom in self.round.root_cause.culprits}
        if self.incident:
            ranks.add(self.incident.rank)  # an earlier controller may have found it
        return ranks

    def open_round(self) -> None:
        self.round = RecoveryRound(self.ranks, self.generation, self.now)

    def close_incident(self) -> None:
        self.incident = None
        self.incident_began = None

    def note_halted(self, rank: Rank, passed: int) -> None:
        if rank.number in self.round.unhalted:
            self.round.unhalted.remove(rank.number)
            self.round.passed = max(self.round.passed, passed)
            self.trained |= passed > 0

    def note_process_gone(self, rank: Rank) -> None:
        self.round.await_new_report(rank.number)
        if self.state is JobState.CHOOSING_SOURCE:
            self.fire(JobTrigger.PROCESS_REPLACED)
