"""The phases of a rank's main thread: one table of transitions, and one table of what follows from each phase.

A step goes LOAD, STEP, VOTE, VOTE_PASSED, UPDATE, TAIL or UPDATE_TAIL, BETWEEN_STEPS. A recovery goes STOPPING,
CLEANING, READY, REBUILD_GROUP, ENTERING, SETUP, RESUMING, also on a rank that stays in its loop and so has nothing to
set up. `PhaseMachine` alone changes the phase, and writes it to the status page.

The enums are of strings because those hash in C. A plain enum hashes in Python code outside this package, where a
stop order may raise `Interrupted` (see monitor/interrupt.py), and that would cut a transition in two.
"""

import contextlib
import enum
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage


class Phase(enum.StrEnum):
    READY = "The rank has reported the state that it holds, and waits for a group."
    REBUILD_GROUP = "The rank joins the new process group, and receives the state that it lacks."
    ENTERING = "The ranks build their job objects, and agree on the last snapshot and checkpoint."
    SETUP = "The script's code outside the loops runs. The state is restored as the resumed loop starts."
    RESUMING = "The rank adopts the restored state as its last commit."
    LOAD = "The loader yields the next batch, or the epoch or the loop ends."
    STEP = "The script runs the forward and backward passes."
    WORK = "A function of job.every() runs."
    VOTE = "The rank waits for the result of the commit vote."
    VOTE_PASSED = "All ranks go on. The rank copies its state if the update may have to be undone."
    UPDATE = "The block of job.update() runs, so the shared state is half-written."
    TAIL = "The step is committed, and the script's code after the block runs."
    UPDATE_TAIL = "The script's code after the block runs. It may change state, so it counts as part of the update."
    BETWEEN_STEPS = "The rank saves its rank-local state, and finds out which actions are due."
    SAVING = "The ranks audit their replicas, or take a snapshot or a checkpoint."
    PAUSED = "The rank waits for the order to proceed."
    FINAL_VOTE = "The function has returned, and the rank waits until it has on all ranks."
    FINISHED = "The rank waits for the controller to confirm that the job is done."
    RELEASED = "The resilient function returns to its caller."
    STOPPING = "An exception has ended the step or the function, and the rank waits until its collectives are aborted."
    CLEANING = "The rank keeps the state that is whole, and ends its connections."
    LEAVING = "The rank has found that it cannot go on where it is, so it leaves the function to enter it again."


class Trigger(enum.StrEnum):
    DONE = "The work of the phase is done."
    FORM_GROUP = "The controller orders the ranks to form a group."
    RESUME = "The function reaches the loop that it has to go on with."
    BEGIN_STEP = "The loop needs its next step."
    BEGIN_WORK = "A function of job.every() is due."
    VOTE = "The rank votes to commit a step, a piece of work, or the start or end of a loop or an epoch."
    PASS = "The vote passes, or the controller says that it has passed on some rank."
    COMMIT = "The rank has saved its rank-local state for the new commit index."
    COMMIT_BLOCK = "The block has ended. The rank will save its rank-local state once the tail has ended too."
    NEXT = "The loop goes on."
    SAVE = "An audit, a snapshot or a checkpoint is due, or a pause ends."
    PAUSE = "The controller has ordered a pause."
    END_LOOP = "The end of the loop is committed."
    LEAVE_LOOP = "The script has left a loop with break or return, or has caught an exception from it."
    RETURN = "The function returns."
    FINISH = "The last checkpoint is taken."
    FAIL = "An exception ends the step or the function: a fault, or the interruption that follows a stop order."
    LEAVE_FUNCTION = "The rank cannot restore its objects in place, or all ranks have to set up together."


class OnStop(enum.StrEnum):
    """What the monitor thread does with the main thread after a stop order."""

    INTERRUPT = "It interrupts it at once."
    INTERRUPT_LATE = "It first gives it a moment, since this code does not run again."
    WAIT = "It waits, since this is our own code, which looks for a stop itself."
    WAIT_FOR_UPDATE = "It waits much longer, and puts off the abort of collectives for a moment."
    WAIT_FOR_TAIL = "It does the same as for an update, but interrupts it in the end."
    NOTHING = "The main thread is not in the function."


class PhaseRules(NamedTuple):
    """What follows from a phase. None keeps the value of the phase before."""

    on_stop: OnStop
    state_is_whole: bool | None
    status: pb.Phase | None  # what the status page shows


INITIAL = Phase.READY

_LEFT_EARLY = (
    Phase.RESUMING,
    Phase.LOAD,
    Phase.STEP,
    Phase.WORK,
    Phase.VOTE,
    Phase.TAIL,
    Phase.UPDATE_TAIL,
    Phase.BETWEEN_STEPS,
    Phase.SAVING,
    Phase.PAUSED,
)

TRANSITIONS: Mapping[tuple[Phase, Trigger], Phase] = {
    # A start, or the second half of a recovery.
    (Phase.READY, Trigger.FORM_GROUP): Phase.REBUILD_GROUP,
    (Phase.REBUILD_GROUP, Trigger.DONE): Phase.ENTERING,
    (Phase.ENTERING, Trigger.DONE): Phase.SETUP,
    (Phase.REBUILD_GROUP, Trigger.LEAVE_FUNCTION): Phase.LEAVING,
    (Phase.SETUP, Trigger.LEAVE_FUNCTION): Phase.LEAVING,
    (Phase.LEAVING, Trigger.DONE): Phase.REBUILD_GROUP,
    (Phase.SETUP, Trigger.RESUME): Phase.RESUMING,
    (Phase.RESUMING, Trigger.DONE): Phase.SETUP,
    (Phase.SETUP, Trigger.VOTE): Phase.VOTE,  # a loop starts
    (Phase.SETUP, Trigger.NEXT): Phase.BETWEEN_STEPS,  # a loop goes on after a recovery
    # A step.
    (Phase.BETWEEN_STEPS, Trigger.BEGIN_STEP): Phase.LOAD,
    (Phase.LOAD, Trigger.DONE): Phase.STEP,
    (Phase.STEP, Trigger.VOTE): Phase.VOTE,
    (Phase.VOTE, Trigger.PASS): Phase.VOTE_PASSED,
    (Phase.VOTE_PASSED, Trigger.DONE): Phase.UPDATE,
    (Phase.UPDATE, Trigger.COMMIT): Phase.TAIL,
    (Phase.TAIL, Trigger.NEXT): Phase.BETWEEN_STEPS,
    (Phase.UPDATE, Trigger.COMMIT_BLOCK): Phase.UPDATE_TAIL,
    (Phase.UPDATE_TAIL, Trigger.NEXT): Phase.BETWEEN_STEPS,
    # The other commits.
    (Phase.BETWEEN_STEPS, Trigger.BEGIN_WORK): Phase.WORK,
    (Phase.WORK, Trigger.VOTE): Phase.VOTE,
    (Phase.LOAD, Trigger.VOTE): Phase.VOTE,  # an epoch or a loop ends
    (Phase.VOTE, Trigger.VOTE): Phase.VOTE,  # the script has caught the error of a vote
    # Between two steps.
    (Phase.BETWEEN_STEPS, Trigger.SAVE): Phase.SAVING,
    (Phase.SAVING, Trigger.DONE): Phase.BETWEEN_STEPS,
    (Phase.BETWEEN_STEPS, Trigger.PAUSE): Phase.PAUSED,
    (Phase.PAUSED, Trigger.SAVE): Phase.SAVING,
    # The end of a loop, and of the function.
    (Phase.BETWEEN_STEPS, Trigger.END_LOOP): Phase.SETUP,
    **{(phase, Trigger.LEAVE_LOOP): Phase.SETUP for phase in _LEFT_EARLY},
    (Phase.SETUP, Trigger.RETURN): Phase.FINAL_VOTE,
    (Phase.FINAL_VOTE, Trigger.PASS): Phase.BETWEEN_STEPS,
    (Phase.BETWEEN_STEPS, Trigger.FINISH): Phase.FINISHED,
    (Phase.FINISHED, Trigger.DONE): Phase.RELEASED,
    # The first half of a recovery.
    **{(phase, Trigger.FAIL): Phase.STOPPING for phase in Phase if phase not in (Phase.STOPPING, Phase.CLEANING)},
    (Phase.STOPPING, Trigger.DONE): Phase.CLEANING,
    (Phase.CLEANING, Trigger.DONE): Phase.READY,
}

RULES: Mapping[Phase, PhaseRules] = {
    Phase.READY: PhaseRules(OnStop.NOTHING, True, None),
    Phase.REBUILD_GROUP: PhaseRules(OnStop.INTERRUPT, True, pb.SETUP),
    Phase.LEAVING: PhaseRules(OnStop.WAIT, True, pb.SETUP),
    Phase.ENTERING: PhaseRules(OnStop.WAIT, True, pb.SETUP),
    Phase.SETUP: PhaseRules(OnStop.INTERRUPT, True, pb.SETUP),
    Phase.RESUMING: PhaseRules(OnStop.WAIT, True, pb.SETUP),
    Phase.LOAD: PhaseRules(OnStop.INTERRUPT, True, pb.LOAD),
    Phase.STEP: PhaseRules(OnStop.INTERRUPT, True, pb.STEP),
    Phase.WORK: PhaseRules(OnStop.INTERRUPT, True, pb.WORK),
    Phase.VOTE: PhaseRules(OnStop.WAIT, True, pb.VOTE),
    Phase.VOTE_PASSED: PhaseRules(OnStop.WAIT_FOR_UPDATE, True, pb.UPDATE),
    Phase.UPDATE: PhaseRules(OnStop.WAIT_FOR_UPDATE, False, pb.UPDATE),
    Phase.TAIL: PhaseRules(OnStop.INTERRUPT_LATE, True, pb.TAIL),
    Phase.UPDATE_TAIL: PhaseRules(OnStop.WAIT_FOR_TAIL, False, pb.TAIL),
    Phase.BETWEEN_STEPS: PhaseRules(OnStop.WAIT, True, None),
    Phase.SAVING: PhaseRules(OnStop.WAIT, True, pb.SAVING),
    Phase.PAUSED: PhaseRules(OnStop.WAIT, True, pb.PAUSED),
    Phase.FINAL_VOTE: PhaseRules(OnStop.WAIT, True, pb.VOTE),
    Phase.FINISHED: PhaseRules(OnStop.WAIT, True, pb.VOTE),
    Phase.RELEASED: PhaseRules(OnStop.NOTHING, True, None),
    # The controller judges a fault by the phase in which it occurred, so the page still shows that one.
    Phase.STOPPING: PhaseRules(OnStop.NOTHING, None, None),
    Phase.CLEANING: PhaseRules(OnStop.NOTHING, None, pb.RECOVERY),
}


class PhaseMachine:
    """Only the main thread fires triggers. The monitor thread reads the attributes, each of which is set in one go."""

    def __init__(self, page: StatusPage) -> None:
        self._page = page
        self.current = INITIAL
        self.on_stop = RULES[INITIAL].on_stop
        self.state_is_whole = True

    def fire(self, trigger: Trigger) -> None:
        phase = TRANSITIONS.get((self.current, trigger))
        if phase is None:
            raise RuntimeError(f"a rank in phase {self.current.name} cannot take the trigger {trigger.name}")
        on_stop, state_is_whole, status = RULES[phase]
        self.current = phase
        self.on_stop = on_stop
        if state_is_whole is not None:
            self.state_is_whole = state_is_whole
        if status is not None:
            self._page.progressed_at = time.monotonic()
            self._page.phase = status

    @contextlib.contextmanager
    def running_once(self) -> Iterator[None]:
        """For the script's code that runs at most once, within a phase: that of job.once(), on_save and on_pause."""
        if self.on_stop in (OnStop.INTERRUPT, OnStop.WAIT):
            self.on_stop = OnStop.INTERRUPT_LATE
            try:
                yield
            finally:
                self.on_stop = RULES[self.current].on_stop
        else:
            yield
