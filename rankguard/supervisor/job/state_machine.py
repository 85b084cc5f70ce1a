"""The job's states, and the table of transitions between them.

`JobStateMachine` is the only owner of the state. A handler names what has happened, as a trigger, and the table says
where that leads. The first start takes the same path as a recovery, from COLLECTING_REPORTS on.

Two things are not states. A pause lasts through a recovery, so `CommandQueue` keeps it. A missing host is a rank that
has yet to report, so the job waits for it in COLLECTING_REPORTS.
"""

from collections.abc import Mapping
from enum import Enum


class JobState(Enum):
    JOINING = "The controller waits until every rank has a host."
    TAKING_OVER = "This controller is new, and waits for the hosts of a running job to reconnect."
    RUNNING_WITHOUT_API = "The script forms its own group, so a fault restarts all ranks."

    STOPPING = "The ranks abort their collectives, and each says which commit vote it last saw pass."
    COLLECTING_REPORTS = "Processes start or clean up, and each rank reports the state that it holds."
    CHOOSING_SOURCE = "The controller picks the ranks' own state, or asks the agents for a snapshot or a checkpoint."
    REBUILDING_GROUP = "The ranks form the new process group."
    REPAIRING = "The ranks that lack state receive it."
    RESUMING = "The resilient function runs up to the step at which training goes on."
    TRAINING = "The ranks make steps, and the controller only watches."

    RELEASED = "The resilient function has returned on all ranks, and the rest of the script runs."
    STOPPING_TO_SAVE = "The ranks abort their collectives, in a job that cannot go on."
    COLLECTING_TO_SAVE = "The ranks report their state, and agents report for dead ranks. No process starts."
    SAVING = "The agents finish their writes, and write the last checkpoint."
    ENDED = "The exit code and the verdict have gone out."


class JobTrigger(Enum):
    ALL_HOSTS_JOINED = "Every rank has a host."
    API_NOT_USED = "The script does not name the API, or has formed a group of its own."
    API_CALLED = "A rank has called a resilient function after all."

    HOST_RECONNECTED = "A host has joined that belongs to a job which this controller does not know."
    FOUND_STARTING = "The hosts that reconnected had not formed their first group."
    FOUND_TRAINING = "The hosts that reconnected were training."
    FOUND_RECOVERING = "The hosts that reconnected were in a recovery."
    FOUND_RELEASED = "The resilient function had returned on the hosts that reconnected."

    FAULT = "A fault is found, or a stop cannot wait for the end of the step."
    ALL_HALTED = "Every rank has aborted its collectives, or is dead."
    ALL_READY = "Every rank has reported the state that it holds."
    PROCESS_REPLACED = "A rank has a new process, so its report is missing again."
    SOURCE_CHOSEN = "The controller knows where each rank gets its state."
    GROUP_FORMED = "Every rank is in the new process group."
    ALL_REPAIRED = "Every rank holds the chosen state."
    ALL_RESUMED = "Every rank has reached the step at which training goes on."

    ALL_RETURNED = "The resilient function has returned on every rank."
    CANNOT_GO_ON = "The job must end, but what the ranks hold is worth saving."
    FINAL_SAVE = "The end is decided, and nothing more is needed from the ranks."
    END = "The save is over or out of time, or there is to be none."


INITIAL = JobState.JOINING

# The ranks have a process group, or are forming it.
WITH_GROUP = (JobState.REBUILDING_GROUP, JobState.REPAIRING, JobState.RESUMING, JobState.TRAINING)
# The ranks have none, and the job means to give them a new one.
BEFORE_GROUP = (JobState.STOPPING, JobState.COLLECTING_REPORTS, JobState.CHOOSING_SOURCE)

TRANSITIONS: Mapping[tuple[JobState, JobTrigger], JobState] = {
    # The start
    (JobState.JOINING, JobTrigger.ALL_HOSTS_JOINED): JobState.COLLECTING_REPORTS,
    (JobState.COLLECTING_REPORTS, JobTrigger.API_NOT_USED): JobState.RUNNING_WITHOUT_API,
    (JobState.RUNNING_WITHOUT_API, JobTrigger.API_CALLED): JobState.COLLECTING_REPORTS,
    # A recovery. A further fault before the new group forms is part of the same one, and changes no state.
    **{(state, JobTrigger.FAULT): JobState.STOPPING for state in WITH_GROUP},
    (JobState.STOPPING, JobTrigger.ALL_HALTED): JobState.COLLECTING_REPORTS,
    (JobState.COLLECTING_REPORTS, JobTrigger.ALL_READY): JobState.CHOOSING_SOURCE,
    (JobState.CHOOSING_SOURCE, JobTrigger.PROCESS_REPLACED): JobState.COLLECTING_REPORTS,
    (JobState.CHOOSING_SOURCE, JobTrigger.SOURCE_CHOSEN): JobState.REBUILDING_GROUP,
    (JobState.REBUILDING_GROUP, JobTrigger.GROUP_FORMED): JobState.REPAIRING,
    (JobState.REPAIRING, JobTrigger.ALL_REPAIRED): JobState.RESUMING,
    (JobState.RESUMING, JobTrigger.ALL_RESUMED): JobState.TRAINING,
    # Controller failover. A recovery starts over, since the hosts may have had different orders of it.
    (JobState.JOINING, JobTrigger.HOST_RECONNECTED): JobState.TAKING_OVER,
    (JobState.TAKING_OVER, JobTrigger.FOUND_STARTING): JobState.COLLECTING_REPORTS,
    (JobState.TAKING_OVER, JobTrigger.FOUND_TRAINING): JobState.TRAINING,
    (JobState.TAKING_OVER, JobTrigger.FOUND_RECOVERING): JobState.STOPPING,
    (JobState.TAKING_OVER, JobTrigger.FOUND_RELEASED): JobState.RELEASED,
    # The end. Ranks can return, or stand still for a stop, before the controller has heard that they resumed.
    **{(state, JobTrigger.ALL_RETURNED): JobState.RELEASED for state in WITH_GROUP},
    (JobState.STOPPING, JobTrigger.CANNOT_GO_ON): JobState.STOPPING_TO_SAVE,
    (JobState.COLLECTING_REPORTS, JobTrigger.CANNOT_GO_ON): JobState.COLLECTING_TO_SAVE,
    (JobState.CHOOSING_SOURCE, JobTrigger.CANNOT_GO_ON): JobState.COLLECTING_TO_SAVE,
    (JobState.STOPPING_TO_SAVE, JobTrigger.ALL_HALTED): JobState.COLLECTING_TO_SAVE,
    (JobState.COLLECTING_TO_SAVE, JobTrigger.FINAL_SAVE): JobState.SAVING,
    (JobState.RELEASED, JobTrigger.FINAL_SAVE): JobState.SAVING,
    **{(state, JobTrigger.FINAL_SAVE): JobState.SAVING for state in WITH_GROUP},  # an operator's stop
    **{(state, JobTrigger.FINAL_SAVE): JobState.SAVING for state in BEFORE_GROUP},  # giving up with mode TTP off
    # A signal can end the job at any time, except that a new controller reads nothing until it has taken over.
    **{
        (state, JobTrigger.END): JobState.ENDED
        for state in JobState
        if state not in (JobState.TAKING_OVER, JobState.ENDED)
    },
}


class IllegalTransition(RuntimeError):
    """A bug in the controller."""


class JobStateMachine:
    def __init__(self) -> None:
        self._state = INITIAL

    @property
    def state(self) -> JobState:
        return self._state

    def fire(self, trigger: JobTrigger) -> None:
        if (self._state, trigger) not in TRANSITIONS:
            raise IllegalTransition(f"{trigger.name} in state {self._state.name}")
        self._state = TRANSITIONS[self._state, trigger]
