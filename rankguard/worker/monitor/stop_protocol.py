"""A rank's decisions after a fault: whether its vote has passed, what it reports, and how its main thread is stopped.

There is no thread, I/O or clock here, so the simulation runs this code too. In a worker both threads call it, under
the monitor thread's lock where a method says so.
"""

from rankguard.errors import PeerBadResult, PeerFailed
from rankguard.faults.classify import damages_process
from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage
from rankguard.worker.phases import OnStop, PhaseMachine, Trigger

# Seconds after a stop order.
_UPDATE_GRACE = 0.1  # before collectives are aborted under an update, which may be about to end
_RUN_ONCE_GRACE = 0.25  # before code that runs at most once is interrupted
_FORCE_AFTER = 2.0  # before even cleanup code is interrupted
STUCK_AFTER = 5.0  # before the process is given up
_TAIL_GRACE = 30.0  # before a tail that changes state is interrupted; it may be writing a large file
_STUCK_IN_UPDATE_AFTER = 60.0
_ABORT_SECONDS = 15.0  # for the main thread's wait until collectives are aborted, and the device is idle

_IN_UPDATE = (OnStop.WAIT_FOR_UPDATE, OnStop.WAIT_FOR_TAIL)


class Interrupted(BaseException):
    """Takes the main thread out of the function. It is no Exception, so that `except Exception` lets it by."""


class StopProtocol:
    def __init__(self, page: StatusPage, phases: PhaseMachine) -> None:
        self.stopping = False
        self.aborted = False  # the collectives are
        self.in_doubt = False  # the rank has voted, and waits to hear whether any rank has passed
        self.given_up = False  # the main thread is stuck, and the process is to be replaced
        self.awaits_block = False  # in a loop with job.attempt(), and outside that block
        self.awaits_device_since: float | None = None  # the main thread has left its step, and waits for the abort
        self.resolution: pb.ResolveVote | None = None
        self._page = page
        self._phases = phases
        self._waiting_since = 0.0
        self._in_update_at = 0.0  # when the main thread was last seen there

    # Orders

    def note_stop(self, order: pb.Order, now: float) -> pb.Halted:
        """Under the lock. Returns the answer: no vote passes after it unless the controller says so."""
        self._waiting_since = now
        self.stopping = True
        self._page.generation = order.generation
        return pb.Halted(passed=self._page.passed)

    def note_form(self, order: pb.Order) -> None:
        self.resolution = None  # not at the next stop, since a vote may fail before that order arrives
        self._page.passed = order.form.commit_index
        self._page.generation = order.generation

    def reset(self) -> None:
        """Under the lock, once the old group is gone. No stop order comes before the rank has reported Ready."""
        self.stopping = False
        self.aborted = False

    # The commit vote

    def try_to_pass(self, commit_index: int, has_result: bool) -> bool:
        """Under the lock. If this fails, others may still have passed, so the rank keeps its gradients and asks."""
        if has_result and not self.stopping:
            self._pass(commit_index)
            return True
        self.in_doubt = True
        return False

    def resolve(self, commit_index: int, now: float) -> bool:
        """Under the lock, once the resolution has come. Returns whether the rank runs its update after all."""
        assert self.resolution is not None
        self.in_doubt = False
        self._waiting_since = now
        if self.resolution.passed < commit_index or self.given_up:
            return False
        self._pass(commit_index)
        return True

    def _pass(self, commit_index: int) -> None:
        self._page.passed = commit_index
        self._phases.fire(Trigger.PASS)

    # Reports

    def reports_error(self, error: BaseException, always: bool = False) -> bool:
        """After a stop order, most errors only come from the abort, and say nothing about this rank."""
        if isinstance(error, Interrupted | PeerBadResult | PeerFailed):
            return False
        return always or not self.stopping or damages_process(error)

    def reports_stage(self, stage: pb.Stage) -> bool:
        """Under the lock. After a stop order, the report would carry the next generation's number."""
        return stage == pb.STOP or not self.stopping

    # Stopping the main thread

    def should_abort(self, now: float, leaves_garbage: bool = False) -> bool:
        """An abort that `leaves_garbage` raises nothing, so the script's code must be interrupted with it."""
        on_stop = self._phases.on_stop
        if self.aborted:
            return True
        if on_stop in _IN_UPDATE:
            return now - self._waiting_since > _UPDATE_GRACE
        if leaves_garbage and on_stop in (OnStop.INTERRUPT, OnStop.INTERRUPT_LATE):
            return self.should_interrupt(now)
        return True

    def should_interrupt(self, now: float) -> bool:
        on_stop = self._phases.on_stop
        if on_stop is OnStop.INTERRUPT_LATE or (on_stop is OnStop.INTERRUPT and self.awaits_block):
            return self.stopping and now - self._waiting_since > _RUN_ONCE_GRACE
        if on_stop is OnStop.WAIT_FOR_TAIL:
            return self.stopping and now - self._waiting_since > _TAIL_GRACE
        return self.stopping and on_stop is OnStop.INTERRUPT

    def should_force(self, now: float) -> bool:
        return now - self._waiting_since > _FORCE_AFTER

    def give_up_if_stuck(self, now: float, cannot_come_out: bool) -> bool:
        """Under the lock. Returns True at most once."""
        on_stop = self._phases.on_stop
        if self.in_doubt or self.given_up:
            return False
        if on_stop is OnStop.NOTHING:
            since = self.awaits_device_since
            self.given_up = since is not None and now - since > _ABORT_SECONDS
            return self.given_up
        if on_stop in _IN_UPDATE:
            self._in_update_at = now
            is_late = now - self._waiting_since > _STUCK_IN_UPDATE_AFTER
        else:
            is_late = now - max(self._waiting_since, self._in_update_at) > STUCK_AFTER
        self.given_up = cannot_come_out or is_late
        return self.given_up
