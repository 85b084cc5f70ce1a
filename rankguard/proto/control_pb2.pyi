from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProcessState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UNSTARTED: _ClassVar[ProcessState]
    ORDERED: _ClassVar[ProcessState]
    BOOTING: _ClassVar[ProcessState]
    WORKING: _ClassVar[ProcessState]
    STOPPING: _ClassVar[ProcessState]
    GONE: _ClassVar[ProcessState]

class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SETUP: _ClassVar[Phase]
    LOAD: _ClassVar[Phase]
    STEP: _ClassVar[Phase]
    WORK: _ClassVar[Phase]
    VOTE: _ClassVar[Phase]
    UPDATE: _ClassVar[Phase]
    TAIL: _ClassVar[Phase]
    RECOVERY: _ClassVar[Phase]
    SAVING: _ClassVar[Phase]
    PAUSED: _ClassVar[Phase]

class StepAction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NO_ACTION: _ClassVar[StepAction]
    SNAPSHOT: _ClassVar[StepAction]
    SAVE: _ClassVar[StepAction]
    PAUSE: _ClassVar[StepAction]
    PAUSE_BEFORE_END: _ClassVar[StepAction]
    AUDIT: _ClassVar[StepAction]

class VoteKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NO_VOTE: _ClassVar[VoteKind]
    START_LOOP: _ClassVar[VoteKind]
    APPLY_STEP: _ClassVar[VoteKind]
    SKIP_STEP: _ClassVar[VoteKind]
    APPLY_WORK: _ClassVar[VoteKind]
    END_WORK: _ClassVar[VoteKind]
    END_EPOCH: _ClassVar[VoteKind]
    END_LOOP: _ClassVar[VoteKind]
    RETURN: _ClassVar[VoteKind]

class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STOP: _ClassVar[Stage]
    CLEAN: _ClassVar[Stage]
    REBUILD_GROUP: _ClassVar[Stage]
    REPAIR: _ClassVar[Stage]
    RESUME: _ClassVar[Stage]

class Destination(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CHECKPOINT_FOLDER: _ClassVar[Destination]
    LOG_FOLDER: _ClassVar[Destination]
    TEMPORARY_FOLDER: _ClassVar[Destination]
UNSTARTED: ProcessState
ORDERED: ProcessState
BOOTING: ProcessState
WORKING: ProcessState
STOPPING: ProcessState
GONE: ProcessState
SETUP: Phase
LOAD: Phase
STEP: Phase
WORK: Phase
VOTE: Phase
UPDATE: Phase
TAIL: Phase
RECOVERY: Phase
SAVING: Phase
PAUSED: Phase
NO_ACTION: StepAction
SNAPSHOT: StepAction
SAVE: StepAction
PAUSE: StepAction
PAUSE_BEFORE_END: StepAction
AUDIT: StepAction
NO_VOTE: VoteKind
START_LOOP: VoteKind
APPLY_STEP: VoteKind
SKIP_STEP: VoteKind
APPLY_WORK: VoteKind
END_WORK: VoteKind
END_EPOCH: VoteKind
END_LOOP: VoteKind
RETURN: VoteKind
STOP: Stage
CLEAN: Stage
REBUILD_GROUP: Stage
REPAIR: Stage
RESUME: Stage
CHECKPOINT_FOLDER: Destination
LOG_FOLDER: Destination
TEMPORARY_FOLDER: Destination

class Command(_message.Message):
    __slots__ = ("verb", "id")
    VERB_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    verb: str
    id: int
    def __init__(self, verb: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("ok", "text", "id")
    OK_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ok: bool
    text: str
    id: int
    def __init__(self, ok: bool = ..., text: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("most_ranks", "stacks")
    MOST_RANKS_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    most_ranks: int
    stacks: bool
    def __init__(self, most_ranks: _Optional[int] = ..., stacks: bool = ...) -> None: ...

class Overview(_message.Message):
    __slots__ = ("time", "state", "detail", "job", "working_hosts", "spare_hosts", "missing_hosts", "incident_history", "generation", "step", "elapsed_seconds", "lost_seconds", "goodput", "step_stats", "rank_groups", "ranks", "stragglers", "stacks")
    TIME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    WORKING_HOSTS_FIELD_NUMBER: _ClassVar[int]
    SPARE_HOSTS_FIELD_NUMBER: _ClassVar[int]
    MISSING_HOSTS_FIELD_NUMBER: _ClassVar[int]
    INCIDENT_HISTORY_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOST_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GOODPUT_FIELD_NUMBER: _ClassVar[int]
    STEP_STATS_FIELD_NUMBER: _ClassVar[int]
    RANK_GROUPS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    STRAGGLERS_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    time: float
    state: str
    detail: str
    job: JobSpec
    working_hosts: int
    spare_hosts: int
    missing_hosts: int
    incident_history: IncidentHistory
    generation: int
    step: int
    elapsed_seconds: float
    lost_seconds: float
    goodput: float
    step_stats: StepStats
    rank_groups: _containers.RepeatedCompositeFieldContainer[RankGroup]
    ranks: _containers.RepeatedCompositeFieldContainer[RankRow]
    stragglers: _containers.RepeatedCompositeFieldContainer[Straggler]
    stacks: _containers.RepeatedCompositeFieldContainer[StackGroup]
    def __init__(self, time: _Optional[float] = ..., state: _Optional[str] = ..., detail: _Optional[str] = ..., job: _Optional[_Union[JobSpec, _Mapping]] = ..., working_hosts: _Optional[int] = ..., spare_hosts: _Optional[int] = ..., missing_hosts: _Optional[int] = ..., incident_history: _Optional[_Union[IncidentHistory, _Mapping]] = ..., generation: _Optional[int] = ..., step: _Optional[int] = ..., elapsed_seconds: _Optional[float] = ..., lost_seconds: _Optional[float] = ..., goodput: _Optional[float] = ..., step_stats: _Optional[_Union[StepStats, _Mapping]] = ..., rank_groups: _Optional[_Iterable[_Union[RankGroup, _Mapping]]] = ..., ranks: _Optional[_Iterable[_Union[RankRow, _Mapping]]] = ..., stragglers: _Optional[_Iterable[_Union[Straggler, _Mapping]]] = ..., stacks: _Optional[_Iterable[_Union[StackGroup, _Mapping]]] = ...) -> None: ...

class StepStats(_message.Message):
    __slots__ = ("step_seconds", "loss", "time", "steps", "seconds")
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    step_seconds: float
    loss: float
    time: float
    steps: int
    seconds: float
    def __init__(self, step_seconds: _Optional[float] = ..., loss: _Optional[float] = ..., time: _Optional[float] = ..., steps: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class RankGroup(_message.Message):
    __slots__ = ("state", "anomaly", "ranks")
    STATE_FIELD_NUMBER: _ClassVar[int]
    ANOMALY_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    state: str
    anomaly: str
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, state: _Optional[str] = ..., anomaly: _Optional[str] = ..., ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class RankRow(_message.Message):
    __slots__ = ("rank", "host", "step", "phase", "busy")
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    rank: int
    host: str
    step: int
    phase: Phase
    busy: float
    def __init__(self, rank: _Optional[int] = ..., host: _Optional[str] = ..., step: _Optional[int] = ..., phase: _Optional[_Union[Phase, str]] = ..., busy: _Optional[float] = ...) -> None: ...

class Straggler(_message.Message):
    __slots__ = ("rank", "host", "slowdown")
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    SLOWDOWN_FIELD_NUMBER: _ClassVar[int]
    rank: int
    host: str
    slowdown: float
    def __init__(self, rank: _Optional[int] = ..., host: _Optional[str] = ..., slowdown: _Optional[float] = ...) -> None: ...

class StackGroup(_message.Message):
    __slots__ = ("ranks", "place", "stack")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    place: str
    stack: str
    def __init__(self, ranks: _Optional[_Iterable[int]] = ..., place: _Optional[str] = ..., stack: _Optional[str] = ...) -> None: ...

class IncidentHistory(_message.Message):
    __slots__ = ("faults", "host_faults", "rank_faults", "incidents", "recoveries", "recoveries_by_bound", "recovery_seconds", "stage_seconds", "steps_lost", "skipped_batches", "controller_restarts", "checkpoint", "snapshot", "checkpoints", "failed_checkpoints", "failed_step", "inexact")
    class FaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class HostFaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class RankFaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class RecoveriesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class RecoveriesByBoundEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class StageSecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    HOST_FAULTS_FIELD_NUMBER: _ClassVar[int]
    RANK_FAULTS_FIELD_NUMBER: _ClassVar[int]
    INCIDENTS_FIELD_NUMBER: _ClassVar[int]
    RECOVERIES_FIELD_NUMBER: _ClassVar[int]
    RECOVERIES_BY_BOUND_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STAGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_LOST_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_BATCHES_FIELD_NUMBER: _ClassVar[int]
    CONTROLLER_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    FAILED_CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    FAILED_STEP_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    faults: _containers.ScalarMap[str, int]
    host_faults: _containers.ScalarMap[str, int]
    rank_faults: _containers.ScalarMap[int, int]
    incidents: _containers.RepeatedCompositeFieldContainer[IncidentRecord]
    recoveries: _containers.ScalarMap[str, int]
    recoveries_by_bound: _containers.ScalarMap[int, int]
    recovery_seconds: float
    stage_seconds: _containers.ScalarMap[str, float]
    steps_lost: int
    skipped_batches: int
    controller_restarts: int
    checkpoint: SaveRecord
    snapshot: SaveRecord
    checkpoints: int
    failed_checkpoints: int
    failed_step: int
    inexact: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, faults: _Optional[_Mapping[str, int]] = ..., host_faults: _Optional[_Mapping[str, int]] = ..., rank_faults: _Optional[_Mapping[int, int]] = ..., incidents: _Optional[_Iterable[_Union[IncidentRecord, _Mapping]]] = ..., recoveries: _Optional[_Mapping[str, int]] = ..., recoveries_by_bound: _Optional[_Mapping[int, int]] = ..., recovery_seconds: _Optional[float] = ..., stage_seconds: _Optional[_Mapping[str, float]] = ..., steps_lost: _Optional[int] = ..., skipped_batches: _Optional[int] = ..., controller_restarts: _Optional[int] = ..., checkpoint: _Optional[_Union[SaveRecord, _Mapping]] = ..., snapshot: _Optional[_Union[SaveRecord, _Mapping]] = ..., checkpoints: _Optional[int] = ..., failed_checkpoints: _Optional[int] = ..., failed_step: _Optional[int] = ..., inexact: _Optional[_Iterable[str]] = ...) -> None: ...

class IncidentRecord(_message.Message):
    __slots__ = ("time", "kind", "rank", "host", "step", "message", "faults", "source", "seconds", "steps_lost", "exact", "inexact")
    TIME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_LOST_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    time: float
    kind: str
    rank: int
    host: str
    step: int
    message: str
    faults: int
    source: str
    seconds: float
    steps_lost: int
    exact: bool
    inexact: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, time: _Optional[float] = ..., kind: _Optional[str] = ..., rank: _Optional[int] = ..., host: _Optional[str] = ..., step: _Optional[int] = ..., message: _Optional[str] = ..., faults: _Optional[int] = ..., source: _Optional[str] = ..., seconds: _Optional[float] = ..., steps_lost: _Optional[int] = ..., exact: bool = ..., inexact: _Optional[_Iterable[str]] = ...) -> None: ...

class SaveRecord(_message.Message):
    __slots__ = ("step", "path", "time", "seconds")
    STEP_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    step: int
    path: str
    time: float
    seconds: float
    def __init__(self, step: _Optional[int] = ..., path: _Optional[str] = ..., time: _Optional[float] = ..., seconds: _Optional[float] = ...) -> None: ...

class AgentMessage(_message.Message):
    __slots__ = ("hello", "report", "health", "signalled", "probe_results", "command", "save_result", "saved_list", "persisted", "left", "notice", "stacks", "cannot_start", "reports", "save_backlog", "save_estimate")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    SIGNALLED_FIELD_NUMBER: _ClassVar[int]
    PROBE_RESULTS_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    SAVE_RESULT_FIELD_NUMBER: _ClassVar[int]
    SAVED_LIST_FIELD_NUMBER: _ClassVar[int]
    PERSISTED_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    CANNOT_START_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    SAVE_BACKLOG_FIELD_NUMBER: _ClassVar[int]
    SAVE_ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    report: Report
    health: HealthBatch
    signalled: Signalled
    probe_results: ProbeResults
    command: Command
    save_result: SaveResult
    saved_list: SavedList
    persisted: Persisted
    left: Left
    notice: Notice
    stacks: Stacks
    cannot_start: CannotStart
    reports: ReportBatch
    save_backlog: SaveBacklog
    save_estimate: SaveEstimate
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., health: _Optional[_Union[HealthBatch, _Mapping]] = ..., signalled: _Optional[_Union[Signalled, _Mapping]] = ..., probe_results: _Optional[_Union[ProbeResults, _Mapping]] = ..., command: _Optional[_Union[Command, _Mapping]] = ..., save_result: _Optional[_Union[SaveResult, _Mapping]] = ..., saved_list: _Optional[_Union[SavedList, _Mapping]] = ..., persisted: _Optional[_Union[Persisted, _Mapping]] = ..., left: _Optional[_Union[Left, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., stacks: _Optional[_Union[Stacks, _Mapping]] = ..., cannot_start: _Optional[_Union[CannotStart, _Mapping]] = ..., reports: _Optional[_Union[ReportBatch, _Mapping]] = ..., save_backlog: _Optional[_Union[SaveBacklog, _Mapping]] = ..., save_estimate: _Optional[_Union[SaveEstimate, _Mapping]] = ...) -> None: ...

class ReportBatch(_message.Message):
    __slots__ = ("health", "reports")
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    health: HealthBatch
    reports: _containers.RepeatedCompositeFieldContainer[Report]
    def __init__(self, health: _Optional[_Union[HealthBatch, _Mapping]] = ..., reports: _Optional[_Iterable[_Union[Report, _Mapping]]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "version", "agent", "host", "address", "size", "log_dir", "job", "log_stem", "node", "first_rank", "snapshot_server_port", "store_port", "log_identity", "runs_controller", "failover_record")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LOG_DIR_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    LOG_STEM_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_SERVER_PORT_FIELD_NUMBER: _ClassVar[int]
    STORE_PORT_FIELD_NUMBER: _ClassVar[int]
    LOG_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    RUNS_CONTROLLER_FIELD_NUMBER: _ClassVar[int]
    FAILOVER_RECORD_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    agent: str
    host: str
    address: str
    size: int
    log_dir: str
    job: JobSpec
    log_stem: str
    node: int
    first_rank: int
    snapshot_server_port: int
    store_port: int
    log_identity: str
    runs_controller: bool
    failover_record: FailoverRecord
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., agent: _Optional[str] = ..., host: _Optional[str] = ..., address: _Optional[str] = ..., size: _Optional[int] = ..., log_dir: _Optional[str] = ..., job: _Optional[_Union[JobSpec, _Mapping]] = ..., log_stem: _Optional[str] = ..., node: _Optional[int] = ..., first_rank: _Optional[int] = ..., snapshot_server_port: _Optional[int] = ..., store_port: _Optional[int] = ..., log_identity: _Optional[str] = ..., runs_controller: bool = ..., failover_record: _Optional[_Union[FailoverRecord, _Mapping]] = ...) -> None: ...

class FailoverRecord(_message.Message):
    __slots__ = ("membership", "controller_state", "controller_state_age_seconds", "generation", "formed", "ranks", "resumed")
    class RanksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: ProcessState
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[ProcessState, str]] = ...) -> None: ...
    MEMBERSHIP_FIELD_NUMBER: _ClassVar[int]
    CONTROLLER_STATE_FIELD_NUMBER: _ClassVar[int]
    CONTROLLER_STATE_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    FORMED_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    membership: Membership
    controller_state: ControllerState
    controller_state_age_seconds: float
    generation: int
    formed: int
    ranks: _containers.ScalarMap[int, ProcessState]
    resumed: int
    def __init__(self, membership: _Optional[_Union[Membership, _Mapping]] = ..., controller_state: _Optional[_Union[ControllerState, _Mapping]] = ..., controller_state_age_seconds: _Optional[float] = ..., generation: _Optional[int] = ..., formed: _Optional[int] = ..., ranks: _Optional[_Mapping[int, ProcessState]] = ..., resumed: _Optional[int] = ...) -> None: ...

class CannotStart(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Left(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class JobSpec(_message.Message):
    __slots__ = ("world_size", "max_restarts", "modes", "uses_api", "arrival_seconds", "schedule", "hang_timeouts", "max_skipped_batches", "roll_back_to_checkpoint", "ato_counts", "injects", "imports_api", "dry_run", "spares", "host_seconds", "run_id", "named_folder", "task", "resume_from")
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    MODES_FIELD_NUMBER: _ClassVar[int]
    USES_API_FIELD_NUMBER: _ClassVar[int]
    ARRIVAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    HANG_TIMEOUTS_FIELD_NUMBER: _ClassVar[int]
    MAX_SKIPPED_BATCHES_FIELD_NUMBER: _ClassVar[int]
    ROLL_BACK_TO_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    ATO_COUNTS_FIELD_NUMBER: _ClassVar[int]
    INJECTS_FIELD_NUMBER: _ClassVar[int]
    IMPORTS_API_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    SPARES_FIELD_NUMBER: _ClassVar[int]
    HOST_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    NAMED_FOLDER_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    RESUME_FROM_FIELD_NUMBER: _ClassVar[int]
    world_size: int
    max_restarts: int
    modes: _containers.RepeatedScalarFieldContainer[str]
    uses_api: bool
    arrival_seconds: float
    schedule: Schedule
    hang_timeouts: HangTimeouts
    max_skipped_batches: int
    roll_back_to_checkpoint: bool
    ato_counts: AtoCounts
    injects: bool
    imports_api: bool
    dry_run: bool
    spares: int
    host_seconds: float
    run_id: str
    named_folder: bool
    task: str
    resume_from: bool
    def __init__(self, world_size: _Optional[int] = ..., max_restarts: _Optional[int] = ..., modes: _Optional[_Iterable[str]] = ..., uses_api: bool = ..., arrival_seconds: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., hang_timeouts: _Optional[_Union[HangTimeouts, _Mapping]] = ..., max_skipped_batches: _Optional[int] = ..., roll_back_to_checkpoint: bool = ..., ato_counts: _Optional[_Union[AtoCounts, _Mapping]] = ..., injects: bool = ..., imports_api: bool = ..., dry_run: bool = ..., spares: _Optional[int] = ..., host_seconds: _Optional[float] = ..., run_id: _Optional[str] = ..., named_folder: bool = ..., task: _Optional[str] = ..., resume_from: bool = ...) -> None: ...

class Schedule(_message.Message):
    __slots__ = ("snapshots", "snapshot_steps", "snapshot_seconds", "checkpoint_steps", "checkpoint_seconds", "checkpoint_auto", "final_checkpoint", "audit_steps", "audit_seconds", "audit_auto", "spike_factor", "skip_steps", "restart_epoch")
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_STEPS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_STEPS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_AUTO_FIELD_NUMBER: _ClassVar[int]
    FINAL_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    AUDIT_STEPS_FIELD_NUMBER: _ClassVar[int]
    AUDIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    AUDIT_AUTO_FIELD_NUMBER: _ClassVar[int]
    SPIKE_FACTOR_FIELD_NUMBER: _ClassVar[int]
    SKIP_STEPS_FIELD_NUMBER: _ClassVar[int]
    RESTART_EPOCH_FIELD_NUMBER: _ClassVar[int]
    snapshots: bool
    snapshot_steps: int
    snapshot_seconds: float
    checkpoint_steps: int
    checkpoint_seconds: float
    checkpoint_auto: bool
    final_checkpoint: bool
    audit_steps: int
    audit_seconds: float
    audit_auto: bool
    spike_factor: float
    skip_steps: _containers.RepeatedCompositeFieldContainer[StepRange]
    restart_epoch: bool
    def __init__(self, snapshots: bool = ..., snapshot_steps: _Optional[int] = ..., snapshot_seconds: _Optional[float] = ..., checkpoint_steps: _Optional[int] = ..., checkpoint_seconds: _Optional[float] = ..., checkpoint_auto: bool = ..., final_checkpoint: bool = ..., audit_steps: _Optional[int] = ..., audit_seconds: _Optional[float] = ..., audit_auto: bool = ..., spike_factor: _Optional[float] = ..., skip_steps: _Optional[_Iterable[_Union[StepRange, _Mapping]]] = ..., restart_epoch: bool = ...) -> None: ...

class StepRange(_message.Message):
    __slots__ = ("start", "stop")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class HangTimeouts(_message.Message):
    __slots__ = ("step", "setup", "first_step")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    step: float
    setup: float
    first_step: float
    def __init__(self, step: _Optional[float] = ..., setup: _Optional[float] = ..., first_step: _Optional[float] = ...) -> None: ...

class AtoCounts(_message.Message):
    __slots__ = ("faults", "steps", "threshold")
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    faults: int
    steps: int
    threshold: int
    def __init__(self, faults: _Optional[int] = ..., steps: _Optional[int] = ..., threshold: _Optional[int] = ...) -> None: ...

class Signalled(_message.Message):
    __slots__ = ("signal", "save_seconds")
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    SAVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    signal: int
    save_seconds: float
    def __init__(self, signal: _Optional[int] = ..., save_seconds: _Optional[float] = ...) -> None: ...

class SaveResult(_message.Message):
    __slots__ = ("commit_index", "step", "on_disk", "path", "error", "stall_seconds", "work_seconds", "destination")
    COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ON_DISK_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    STALL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    commit_index: int
    step: int
    on_disk: bool
    path: str
    error: str
    stall_seconds: float
    work_seconds: float
    destination: Destination
    def __init__(self, commit_index: _Optional[int] = ..., step: _Optional[int] = ..., on_disk: bool = ..., path: _Optional[str] = ..., error: _Optional[str] = ..., stall_seconds: _Optional[float] = ..., work_seconds: _Optional[float] = ..., destination: _Optional[_Union[Destination, str]] = ...) -> None: ...

class SaveBacklog(_message.Message):
    __slots__ = ("disk",)
    DISK_FIELD_NUMBER: _ClassVar[int]
    disk: bool
    def __init__(self, disk: bool = ...) -> None: ...

class SaveEstimate(_message.Message):
    __slots__ = ("seconds", "bytes", "measured", "grace_seconds", "signal", "scheduler")
    class Scheduler(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[SaveEstimate.Scheduler]
        SLURM: _ClassVar[SaveEstimate.Scheduler]
        KUBERNETES: _ClassVar[SaveEstimate.Scheduler]
    UNKNOWN: SaveEstimate.Scheduler
    SLURM: SaveEstimate.Scheduler
    KUBERNETES: SaveEstimate.Scheduler
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    MEASURED_FIELD_NUMBER: _ClassVar[int]
    GRACE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    SCHEDULER_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    bytes: int
    measured: bool
    grace_seconds: float
    signal: int
    scheduler: SaveEstimate.Scheduler
    def __init__(self, seconds: _Optional[float] = ..., bytes: _Optional[int] = ..., measured: bool = ..., grace_seconds: _Optional[float] = ..., signal: _Optional[int] = ..., scheduler: _Optional[_Union[SaveEstimate.Scheduler, str]] = ...) -> None: ...

class SavedList(_message.Message):
    __slots__ = ("serial", "snapshots", "loaded", "error", "written", "wanted_commit", "asks_what_to_keep")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    WANTED_COMMIT_FIELD_NUMBER: _ClassVar[int]
    ASKS_WHAT_TO_KEEP_FIELD_NUMBER: _ClassVar[int]
    serial: int
    snapshots: _containers.RepeatedCompositeFieldContainer[HeldSnapshot]
    loaded: str
    error: str
    written: WrittenCheckpoint
    wanted_commit: int
    asks_what_to_keep: bool
    def __init__(self, serial: _Optional[int] = ..., snapshots: _Optional[_Iterable[_Union[HeldSnapshot, _Mapping]]] = ..., loaded: _Optional[str] = ..., error: _Optional[str] = ..., written: _Optional[_Union[WrittenCheckpoint, _Mapping]] = ..., wanted_commit: _Optional[int] = ..., asks_what_to_keep: bool = ...) -> None: ...

class HeldSnapshot(_message.Message):
    __slots__ = ("id", "commit_index", "step", "loop", "rank_files", "path", "sizes", "origin")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LOOP_FIELD_NUMBER: _ClassVar[int]
    RANK_FILES_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    id: int
    commit_index: int
    step: int
    loop: int
    rank_files: int
    path: bytes
    sizes: _containers.ScalarMap[int, int]
    origin: str
    def __init__(self, id: _Optional[int] = ..., commit_index: _Optional[int] = ..., step: _Optional[int] = ..., loop: _Optional[int] = ..., rank_files: _Optional[int] = ..., path: _Optional[bytes] = ..., sizes: _Optional[_Mapping[int, int]] = ..., origin: _Optional[str] = ...) -> None: ...

class WrittenCheckpoint(_message.Message):
    __slots__ = ("commit_index", "step", "path", "destination")
    COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    commit_index: int
    step: int
    path: str
    destination: Destination
    def __init__(self, commit_index: _Optional[int] = ..., step: _Optional[int] = ..., path: _Optional[str] = ..., destination: _Optional[_Union[Destination, str]] = ...) -> None: ...

class Persisted(_message.Message):
    __slots__ = ("written",)
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    written: WrittenCheckpoint
    def __init__(self, written: _Optional[_Union[WrittenCheckpoint, _Mapping]] = ...) -> None: ...

class ProbeResults(_message.Message):
    __slots__ = ("ranks",)
    RANKS_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedCompositeFieldContainer[ProbeResult]
    def __init__(self, ranks: _Optional[_Iterable[_Union[ProbeResult, _Mapping]]] = ...) -> None: ...

class Stacks(_message.Message):
    __slots__ = ("stack_query", "groups")
    STACK_QUERY_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    stack_query: int
    groups: _containers.RepeatedCompositeFieldContainer[StackGroup]
    def __init__(self, stack_query: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[StackGroup, _Mapping]]] = ...) -> None: ...

class ProbeResult(_message.Message):
    __slots__ = ("rank", "connected", "joining", "in_collective", "place", "stack", "failing", "stopped")
    RANK_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    JOINING_FIELD_NUMBER: _ClassVar[int]
    IN_COLLECTIVE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    FAILING_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    rank: int
    connected: bool
    joining: bool
    in_collective: bool
    place: str
    stack: str
    failing: Fault
    stopped: bool
    def __init__(self, rank: _Optional[int] = ..., connected: bool = ..., joining: bool = ..., in_collective: bool = ..., place: _Optional[str] = ..., stack: _Optional[str] = ..., failing: _Optional[_Union[Fault, _Mapping]] = ..., stopped: bool = ...) -> None: ...

class HealthBatch(_message.Message):
    __slots__ = ("ranks", "store_port")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    STORE_PORT_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedCompositeFieldContainer[Health]
    store_port: int
    def __init__(self, ranks: _Optional[_Iterable[_Union[Health, _Mapping]]] = ..., store_port: _Optional[int] = ...) -> None: ...

class Health(_message.Message):
    __slots__ = ("rank", "generation", "commit_index", "step", "phase", "vote_kind", "collectives", "waiting_in", "heartbeat", "phase_changes", "declared_timeout", "warm_steps", "before_update", "samples", "working_samples", "in_debugger", "seconds_since_progress", "steps")
    RANK_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    VOTE_KIND_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    WAITING_IN_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    PHASE_CHANGES_FIELD_NUMBER: _ClassVar[int]
    DECLARED_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    WARM_STEPS_FIELD_NUMBER: _ClassVar[int]
    BEFORE_UPDATE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    WORKING_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    IN_DEBUGGER_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    generation: int
    commit_index: int
    step: int
    phase: Phase
    vote_kind: VoteKind
    collectives: int
    waiting_in: int
    heartbeat: int
    phase_changes: int
    declared_timeout: int
    warm_steps: int
    before_update: bool
    samples: int
    working_samples: int
    in_debugger: bool
    seconds_since_progress: float
    steps: _containers.RepeatedCompositeFieldContainer[StepReport]
    def __init__(self, rank: _Optional[int] = ..., generation: _Optional[int] = ..., commit_index: _Optional[int] = ..., step: _Optional[int] = ..., phase: _Optional[_Union[Phase, str]] = ..., vote_kind: _Optional[_Union[VoteKind, str]] = ..., collectives: _Optional[int] = ..., waiting_in: _Optional[int] = ..., heartbeat: _Optional[int] = ..., phase_changes: _Optional[int] = ..., declared_timeout: _Optional[int] = ..., warm_steps: _Optional[int] = ..., before_update: bool = ..., samples: _Optional[int] = ..., working_samples: _Optional[int] = ..., in_debugger: bool = ..., seconds_since_progress: _Optional[float] = ..., steps: _Optional[_Iterable[_Union[StepReport, _Mapping]]] = ...) -> None: ...

class StepReport(_message.Message):
    __slots__ = ("step", "seconds", "value")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    step: int
    seconds: float
    value: float
    def __init__(self, step: _Optional[int] = ..., seconds: _Optional[float] = ..., value: _Optional[float] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("rank", "generation", "started", "exited", "fault", "halted", "ready", "stuck", "stage_done", "finished", "warning", "info", "inexact", "leaving", "paused", "bad_state", "snapshot_request", "snapshot_done", "state_bytes", "handed_over", "coordinate", "injected", "imported", "cold_start")
    RANK_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    EXITED_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    HALTED_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    STUCK_FIELD_NUMBER: _ClassVar[int]
    STAGE_DONE_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    BAD_STATE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_DONE_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HANDED_OVER_FIELD_NUMBER: _ClassVar[int]
    COORDINATE_FIELD_NUMBER: _ClassVar[int]
    INJECTED_FIELD_NUMBER: _ClassVar[int]
    IMPORTED_FIELD_NUMBER: _ClassVar[int]
    COLD_START_FIELD_NUMBER: _ClassVar[int]
    rank: int
    generation: int
    started: Started
    exited: Exited
    fault: Fault
    halted: Halted
    ready: Ready
    stuck: Stuck
    stage_done: StageDone
    finished: Finished
    warning: WorkerWarning
    info: WorkerWarning
    inexact: Inexact
    leaving: Leaving
    paused: Paused
    bad_state: Fault
    snapshot_request: SnapshotRequest
    snapshot_done: SnapshotDone
    state_bytes: int
    handed_over: HandedOver
    coordinate: CoordinatorRequest
    injected: Injection
    imported: Modules
    cold_start: WorkerWarning
    def __init__(self, rank: _Optional[int] = ..., generation: _Optional[int] = ..., started: _Optional[_Union[Started, _Mapping]] = ..., exited: _Optional[_Union[Exited, _Mapping]] = ..., fault: _Optional[_Union[Fault, _Mapping]] = ..., halted: _Optional[_Union[Halted, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., stuck: _Optional[_Union[Stuck, _Mapping]] = ..., stage_done: _Optional[_Union[StageDone, _Mapping]] = ..., finished: _Optional[_Union[Finished, _Mapping]] = ..., warning: _Optional[_Union[WorkerWarning, _Mapping]] = ..., info: _Optional[_Union[WorkerWarning, _Mapping]] = ..., inexact: _Optional[_Union[Inexact, _Mapping]] = ..., leaving: _Optional[_Union[Leaving, _Mapping]] = ..., paused: _Optional[_Union[Paused, _Mapping]] = ..., bad_state: _Optional[_Union[Fault, _Mapping]] = ..., snapshot_request: _Optional[_Union[SnapshotRequest, _Mapping]] = ..., snapshot_done: _Optional[_Union[SnapshotDone, _Mapping]] = ..., state_bytes: _Optional[int] = ..., handed_over: _Optional[_Union[HandedOver, _Mapping]] = ..., coordinate: _Optional[_Union[CoordinatorRequest, _Mapping]] = ..., injected: _Optional[_Union[Injection, _Mapping]] = ..., imported: _Optional[_Union[Modules, _Mapping]] = ..., cold_start: _Optional[_Union[WorkerWarning, _Mapping]] = ...) -> None: ...

class Started(_message.Message):
    __slots__ = ("pid", "passed")
    PID_FIELD_NUMBER: _ClassVar[int]
    PASSED_FIELD_NUMBER: _ClassVar[int]
    pid: int
    passed: int
    def __init__(self, pid: _Optional[int] = ..., passed: _Optional[int] = ...) -> None: ...

class Exited(_message.Message):
    __slots__ = ("code", "passed", "fault", "ranks_with_same_error")
    CODE_FIELD_NUMBER: _ClassVar[int]
    PASSED_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    RANKS_WITH_SAME_ERROR_FIELD_NUMBER: _ClassVar[int]
    code: int
    passed: int
    fault: Fault
    ranks_with_same_error: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, code: _Optional[int] = ..., passed: _Optional[int] = ..., fault: _Optional[_Union[Fault, _Mapping]] = ..., ranks_with_same_error: _Optional[_Iterable[int]] = ...) -> None: ...

class Fault(_message.Message):
    __slots__ = ("kind", "step", "message", "details", "hint", "sticky", "final", "secondary", "error_type", "mistake_at_start", "timed_out", "bad_state", "culprit_unknown")
    KIND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    STICKY_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    SECONDARY_FIELD_NUMBER: _ClassVar[int]
    ERROR_TYPE_FIELD_NUMBER: _ClassVar[int]
    MISTAKE_AT_START_FIELD_NUMBER: _ClassVar[int]
    TIMED_OUT_FIELD_NUMBER: _ClassVar[int]
    BAD_STATE_FIELD_NUMBER: _ClassVar[int]
    CULPRIT_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    kind: str
    step: int
    message: str
    details: str
    hint: str
    sticky: bool
    final: bool
    secondary: bool
    error_type: str
    mistake_at_start: bool
    timed_out: bool
    bad_state: bool
    culprit_unknown: bool
    def __init__(self, kind: _Optional[str] = ..., step: _Optional[int] = ..., message: _Optional[str] = ..., details: _Optional[str] = ..., hint: _Optional[str] = ..., sticky: bool = ..., final: bool = ..., secondary: bool = ..., error_type: _Optional[str] = ..., mistake_at_start: bool = ..., timed_out: bool = ..., bad_state: bool = ..., culprit_unknown: bool = ...) -> None: ...

class Halted(_message.Message):
    __slots__ = ("passed",)
    PASSED_FIELD_NUMBER: _ClassVar[int]
    passed: int
    def __init__(self, passed: _Optional[int] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("copies", "own_commits", "voted_commits", "store_port", "peer_port", "pristine", "loops_begun", "report_from_memory", "needs")
    class NeedsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: NeededParts
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[NeededParts, _Mapping]] = ...) -> None: ...
    COPIES_FIELD_NUMBER: _ClassVar[int]
    OWN_COMMITS_FIELD_NUMBER: _ClassVar[int]
    VOTED_COMMITS_FIELD_NUMBER: _ClassVar[int]
    STORE_PORT_FIELD_NUMBER: _ClassVar[int]
    PEER_PORT_FIELD_NUMBER: _ClassVar[int]
    PRISTINE_FIELD_NUMBER: _ClassVar[int]
    LOOPS_BEGUN_FIELD_NUMBER: _ClassVar[int]
    REPORT_FROM_MEMORY_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FIELD_NUMBER: _ClassVar[int]
    copies: _containers.RepeatedCompositeFieldContainer[CopySummary]
    own_commits: _containers.RepeatedScalarFieldContainer[int]
    voted_commits: _containers.RepeatedScalarFieldContainer[int]
    store_port: int
    peer_port: int
    pristine: bool
    loops_begun: int
    report_from_memory: bool
    needs: _containers.MessageMap[int, NeededParts]
    def __init__(self, copies: _Optional[_Iterable[_Union[CopySummary, _Mapping]]] = ..., own_commits: _Optional[_Iterable[int]] = ..., voted_commits: _Optional[_Iterable[int]] = ..., store_port: _Optional[int] = ..., peer_port: _Optional[int] = ..., pristine: bool = ..., loops_begun: _Optional[int] = ..., report_from_memory: bool = ..., needs: _Optional[_Mapping[int, NeededParts]] = ...) -> None: ...

class CopySummary(_message.Message):
    __slots__ = ("commit_index", "step", "parts", "effect")
    COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    EFFECT_FIELD_NUMBER: _ClassVar[int]
    commit_index: int
    step: int
    parts: _containers.RepeatedCompositeFieldContainer[PartSummary]
    effect: int
    def __init__(self, commit_index: _Optional[int] = ..., step: _Optional[int] = ..., parts: _Optional[_Iterable[_Union[PartSummary, _Mapping]]] = ..., effect: _Optional[int] = ...) -> None: ...

class PartSummary(_message.Message):
    __slots__ = ("name", "digests", "undeclared", "arrays")
    class DigestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ArraysEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    UNDECLARED_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    name: int
    digests: _containers.ScalarMap[str, int]
    undeclared: _containers.RepeatedScalarFieldContainer[str]
    arrays: _containers.ScalarMap[str, int]
    def __init__(self, name: _Optional[int] = ..., digests: _Optional[_Mapping[str, int]] = ..., undeclared: _Optional[_Iterable[str]] = ..., arrays: _Optional[_Mapping[str, int]] = ...) -> None: ...

class NeededParts(_message.Message):
    __slots__ = ("parts",)
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, parts: _Optional[_Iterable[int]] = ...) -> None: ...

class Leaving(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Stuck(_message.Message):
    __slots__ = ("stack", "as_planned")
    STACK_FIELD_NUMBER: _ClassVar[int]
    AS_PLANNED_FIELD_NUMBER: _ClassVar[int]
    stack: str
    as_planned: bool
    def __init__(self, stack: _Optional[str] = ..., as_planned: bool = ...) -> None: ...

class StageDone(_message.Message):
    __slots__ = ("stage", "setup_seconds", "unprotected", "inexact")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    SETUP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    UNPROTECTED_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    stage: Stage
    setup_seconds: float
    unprotected: bool
    inexact: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, stage: _Optional[_Union[Stage, str]] = ..., setup_seconds: _Optional[float] = ..., unprotected: bool = ..., inexact: _Optional[_Iterable[str]] = ...) -> None: ...

class Finished(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Paused(_message.Message):
    __slots__ = ("step", "saved", "commit_index")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
    step: int
    saved: bool
    commit_index: int
    def __init__(self, step: _Optional[int] = ..., saved: bool = ..., commit_index: _Optional[int] = ...) -> None: ...

class WorkerWarning(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class Inexact(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("ranks", "agents", "generation", "start", "stop", "resolve_vote", "form", "release", "notice", "end", "probe", "actions", "proceed", "list_saved", "report_from_memory", "persist", "answer", "membership", "controller_state", "refusal", "retire", "hold_time_limits", "membership_change", "batch", "grant", "hand_over", "coordinator")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    RESOLVE_VOTE_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    PROCEED_FIELD_NUMBER: _ClassVar[int]
    LIST_SAVED_FIELD_NUMBER: _ClassVar[int]
    REPORT_FROM_MEMORY_FIELD_NUMBER: _ClassVar[int]
    PERSIST_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    MEMBERSHIP_FIELD_NUMBER: _ClassVar[int]
    CONTROLLER_STATE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    RETIRE_FIELD_NUMBER: _ClassVar[int]
    HOLD_TIME_LIMITS_FIELD_NUMBER: _ClassVar[int]
    MEMBERSHIP_CHANGE_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    HAND_OVER_FIELD_NUMBER: _ClassVar[int]
    COORDINATOR_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    agents: _containers.RepeatedScalarFieldContainer[str]
    generation: int
    start: Start
    stop: Stop
    resolve_vote: ResolveVote
    form: FormGroup
    release: Release
    notice: Notice
    end: End
    probe: Probe
    actions: StepActions
    proceed: StepActions
    list_saved: ListSaved
    report_from_memory: ReportFromMemory
    persist: Persist
    answer: Answer
    membership: Membership
    controller_state: ControllerState
    refusal: Refusal
    retire: Retire
    hold_time_limits: HoldTimeLimits
    membership_change: Membership
    batch: OrderBatch
    grant: SnapshotGrant
    hand_over: HandOver
    coordinator: Coordinator
    def __init__(self, ranks: _Optional[_Iterable[int]] = ..., agents: _Optional[_Iterable[str]] = ..., generation: _Optional[int] = ..., start: _Optional[_Union[Start, _Mapping]] = ..., stop: _Optional[_Union[Stop, _Mapping]] = ..., resolve_vote: _Optional[_Union[ResolveVote, _Mapping]] = ..., form: _Optional[_Union[FormGroup, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., actions: _Optional[_Union[StepActions, _Mapping]] = ..., proceed: _Optional[_Union[StepActions, _Mapping]] = ..., list_saved: _Optional[_Union[ListSaved, _Mapping]] = ..., report_from_memory: _Optional[_Union[ReportFromMemory, _Mapping]] = ..., persist: _Optional[_Union[Persist, _Mapping]] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ..., membership: _Optional[_Union[Membership, _Mapping]] = ..., controller_state: _Optional[_Union[ControllerState, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., retire: _Optional[_Union[Retire, _Mapping]] = ..., hold_time_limits: _Optional[_Union[HoldTimeLimits, _Mapping]] = ..., membership_change: _Optional[_Union[Membership, _Mapping]] = ..., batch: _Optional[_Union[OrderBatch, _Mapping]] = ..., grant: _Optional[_Union[SnapshotGrant, _Mapping]] = ..., hand_over: _Optional[_Union[HandOver, _Mapping]] = ..., coordinator: _Optional[_Union[Coordinator, _Mapping]] = ...) -> None: ...

class OrderBatch(_message.Message):
    __slots__ = ("orders",)
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    orders: _containers.RepeatedCompositeFieldContainer[Order]
    def __init__(self, orders: _Optional[_Iterable[_Union[Order, _Mapping]]] = ...) -> None: ...

class HoldTimeLimits(_message.Message):
    __slots__ = ("seconds",)
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    def __init__(self, seconds: _Optional[float] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("restart_count", "max_restarts", "store", "kill_only", "rejoins")
    RESTART_COUNT_FIELD_NUMBER: _ClassVar[int]
    MAX_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    KILL_ONLY_FIELD_NUMBER: _ClassVar[int]
    REJOINS_FIELD_NUMBER: _ClassVar[int]
    restart_count: int
    max_restarts: int
    store: Endpoint
    kill_only: bool
    rejoins: bool
    def __init__(self, restart_count: _Optional[int] = ..., max_restarts: _Optional[int] = ..., store: _Optional[_Union[Endpoint, _Mapping]] = ..., kill_only: bool = ..., rejoins: bool = ...) -> None: ...

class Membership(_message.Message):
    __slots__ = ("job", "slots", "slot_count", "sizes", "oldest_agent", "log_writers", "one_log_folder", "fresh")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    SLOT_COUNT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    OLDEST_AGENT_FIELD_NUMBER: _ClassVar[int]
    LOG_WRITERS_FIELD_NUMBER: _ClassVar[int]
    ONE_LOG_FOLDER_FIELD_NUMBER: _ClassVar[int]
    FRESH_FIELD_NUMBER: _ClassVar[int]
    job: str
    slots: _containers.RepeatedCompositeFieldContainer[HostSlot]
    slot_count: int
    sizes: _containers.ScalarMap[int, int]
    oldest_agent: str
    log_writers: _containers.RepeatedScalarFieldContainer[str]
    one_log_folder: bool
    fresh: bool
    def __init__(self, job: _Optional[str] = ..., slots: _Optional[_Iterable[_Union[HostSlot, _Mapping]]] = ..., slot_count: _Optional[int] = ..., sizes: _Optional[_Mapping[int, int]] = ..., oldest_agent: _Optional[str] = ..., log_writers: _Optional[_Iterable[str]] = ..., one_log_folder: bool = ..., fresh: bool = ...) -> None: ...

class HostSlot(_message.Message):
    __slots__ = ("agent", "host", "snapshot_server", "first_rank", "size", "vacant", "index", "has_lost_host")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_SERVER_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    VACANT_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    HAS_LOST_HOST_FIELD_NUMBER: _ClassVar[int]
    agent: str
    host: str
    snapshot_server: Endpoint
    first_rank: int
    size: int
    vacant: bool
    index: int
    has_lost_host: bool
    def __init__(self, agent: _Optional[str] = ..., host: _Optional[str] = ..., snapshot_server: _Optional[_Union[Endpoint, _Mapping]] = ..., first_rank: _Optional[int] = ..., size: _Optional[int] = ..., vacant: bool = ..., index: _Optional[int] = ..., has_lost_host: bool = ...) -> None: ...

class ControllerState(_message.Message):
    __slots__ = ("serial", "job", "restarts", "trained", "incident", "saved_state_chosen", "released", "pause_wanted", "counters", "ending", "own_state_is_bad", "formed", "incident_history", "device_faults", "inexact", "infos_shown")
    class DeviceFaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_FIELD_NUMBER: _ClassVar[int]
    INCIDENT_FIELD_NUMBER: _ClassVar[int]
    SAVED_STATE_CHOSEN_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    PAUSE_WANTED_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    OWN_STATE_IS_BAD_FIELD_NUMBER: _ClassVar[int]
    FORMED_FIELD_NUMBER: _ClassVar[int]
    INCIDENT_HISTORY_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FAULTS_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    INFOS_SHOWN_FIELD_NUMBER: _ClassVar[int]
    serial: int
    job: JobSpec
    restarts: int
    trained: bool
    incident: Incident
    saved_state_chosen: bool
    released: bool
    pause_wanted: bool
    counters: Counters
    ending: EndDecision
    own_state_is_bad: bool
    formed: int
    incident_history: IncidentHistory
    device_faults: _containers.ScalarMap[str, int]
    inexact: InexactNames
    infos_shown: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, serial: _Optional[int] = ..., job: _Optional[_Union[JobSpec, _Mapping]] = ..., restarts: _Optional[int] = ..., trained: bool = ..., incident: _Optional[_Union[Incident, _Mapping]] = ..., saved_state_chosen: bool = ..., released: bool = ..., pause_wanted: bool = ..., counters: _Optional[_Union[Counters, _Mapping]] = ..., ending: _Optional[_Union[EndDecision, _Mapping]] = ..., own_state_is_bad: bool = ..., formed: _Optional[int] = ..., incident_history: _Optional[_Union[IncidentHistory, _Mapping]] = ..., device_faults: _Optional[_Mapping[str, int]] = ..., inexact: _Optional[_Union[InexactNames, _Mapping]] = ..., infos_shown: _Optional[_Iterable[int]] = ...) -> None: ...

class InexactNames(_message.Message):
    __slots__ = ("always", "this_time")
    ALWAYS_FIELD_NUMBER: _ClassVar[int]
    THIS_TIME_FIELD_NUMBER: _ClassVar[int]
    always: _containers.RepeatedScalarFieldContainer[str]
    this_time: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, always: _Optional[_Iterable[str]] = ..., this_time: _Optional[_Iterable[str]] = ...) -> None: ...

class Counters(_message.Message):
    __slots__ = ("highest_commit", "spent", "skipped_steps", "faults", "committed_steps", "counted_steps", "elapsed_seconds", "useful_seconds", "running", "losses_unknown", "repeats")
    HIGHEST_COMMIT_FIELD_NUMBER: _ClassVar[int]
    SPENT_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_STEPS_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_STEPS_FIELD_NUMBER: _ClassVar[int]
    COUNTED_STEPS_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    USEFUL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    LOSSES_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    highest_commit: int
    spent: int
    skipped_steps: _containers.RepeatedScalarFieldContainer[int]
    faults: int
    committed_steps: int
    counted_steps: int
    elapsed_seconds: float
    useful_seconds: float
    running: bool
    losses_unknown: bool
    repeats: RepeatedFaults
    def __init__(self, highest_commit: _Optional[int] = ..., spent: _Optional[int] = ..., skipped_steps: _Optional[_Iterable[int]] = ..., faults: _Optional[int] = ..., committed_steps: _Optional[int] = ..., counted_steps: _Optional[int] = ..., elapsed_seconds: _Optional[float] = ..., useful_seconds: _Optional[float] = ..., running: bool = ..., losses_unknown: bool = ..., repeats: _Optional[_Union[RepeatedFaults, _Mapping]] = ...) -> None: ...

class RepeatedFaults(_message.Message):
    __slots__ = ("tries", "failures", "unretried", "bad_results", "good_commit", "bad_state_after")
    class Failure(_message.Message):
        __slots__ = ("signature", "step", "commit_index")
        SIGNATURE_FIELD_NUMBER: _ClassVar[int]
        STEP_FIELD_NUMBER: _ClassVar[int]
        COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
        signature: str
        step: int
        commit_index: int
        def __init__(self, signature: _Optional[str] = ..., step: _Optional[int] = ..., commit_index: _Optional[int] = ...) -> None: ...
    class Numbers(_message.Message):
        __slots__ = ("numbers",)
        NUMBERS_FIELD_NUMBER: _ClassVar[int]
        numbers: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, numbers: _Optional[_Iterable[int]] = ...) -> None: ...
    class TriesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: RepeatedFaults.Numbers
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[RepeatedFaults.Numbers, _Mapping]] = ...) -> None: ...
    class UnretriedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: RepeatedFaults.Numbers
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[RepeatedFaults.Numbers, _Mapping]] = ...) -> None: ...
    class BadResultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    TRIES_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    UNRETRIED_FIELD_NUMBER: _ClassVar[int]
    BAD_RESULTS_FIELD_NUMBER: _ClassVar[int]
    GOOD_COMMIT_FIELD_NUMBER: _ClassVar[int]
    BAD_STATE_AFTER_FIELD_NUMBER: _ClassVar[int]
    tries: _containers.MessageMap[str, RepeatedFaults.Numbers]
    failures: _containers.RepeatedCompositeFieldContainer[RepeatedFaults.Failure]
    unretried: _containers.MessageMap[str, RepeatedFaults.Numbers]
    bad_results: _containers.ScalarMap[int, int]
    good_commit: int
    bad_state_after: int
    def __init__(self, tries: _Optional[_Mapping[str, RepeatedFaults.Numbers]] = ..., failures: _Optional[_Iterable[_Union[RepeatedFaults.Failure, _Mapping]]] = ..., unretried: _Optional[_Mapping[str, RepeatedFaults.Numbers]] = ..., bad_results: _Optional[_Mapping[int, int]] = ..., good_commit: _Optional[int] = ..., bad_state_after: _Optional[int] = ...) -> None: ...

class EndDecision(_message.Message):
    __slots__ = ("exit_code", "reason", "rank", "fault")
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    exit_code: int
    reason: str
    rank: int
    fault: Fault
    def __init__(self, exit_code: _Optional[int] = ..., reason: _Optional[str] = ..., rank: _Optional[int] = ..., fault: _Optional[_Union[Fault, _Mapping]] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "exit_code")
    REASON_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    reason: str
    exit_code: int
    def __init__(self, reason: _Optional[str] = ..., exit_code: _Optional[int] = ...) -> None: ...

class Retire(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Stop(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResolveVote(_message.Message):
    __slots__ = ("passed", "incident")
    PASSED_FIELD_NUMBER: _ClassVar[int]
    INCIDENT_FIELD_NUMBER: _ClassVar[int]
    passed: int
    incident: Incident
    def __init__(self, passed: _Optional[int] = ..., incident: _Optional[_Union[Incident, _Mapping]] = ...) -> None: ...

class Incident(_message.Message):
    __slots__ = ("kind", "rank", "host", "step", "message", "bad_state")
    KIND_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    BAD_STATE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    rank: int
    host: str
    step: int
    message: str
    bad_state: bool
    def __init__(self, kind: _Optional[str] = ..., rank: _Optional[int] = ..., host: _Optional[str] = ..., step: _Optional[int] = ..., message: _Optional[str] = ..., bad_state: bool = ...) -> None: ...

class FormGroup(_message.Message):
    __slots__ = ("peers", "store_port", "store_rank", "commit_index", "transfers", "incident", "skipped_steps", "saved", "snapshot_step", "checkpoint_step", "checkpoint_commit")
    PEERS_FIELD_NUMBER: _ClassVar[int]
    STORE_PORT_FIELD_NUMBER: _ClassVar[int]
    STORE_RANK_FIELD_NUMBER: _ClassVar[int]
    COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    INCIDENT_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_STEPS_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_COMMIT_FIELD_NUMBER: _ClassVar[int]
    peers: PeerMap
    store_port: int
    store_rank: int
    commit_index: int
    transfers: _containers.RepeatedCompositeFieldContainer[Transfer]
    incident: Incident
    skipped_steps: _containers.RepeatedScalarFieldContainer[int]
    saved: SavedSnapshot
    snapshot_step: int
    checkpoint_step: int
    checkpoint_commit: int
    def __init__(self, peers: _Optional[_Union[PeerMap, _Mapping]] = ..., store_port: _Optional[int] = ..., store_rank: _Optional[int] = ..., commit_index: _Optional[int] = ..., transfers: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ..., incident: _Optional[_Union[Incident, _Mapping]] = ..., skipped_steps: _Optional[_Iterable[int]] = ..., saved: _Optional[_Union[SavedSnapshot, _Mapping]] = ..., snapshot_step: _Optional[int] = ..., checkpoint_step: _Optional[int] = ..., checkpoint_commit: _Optional[int] = ...) -> None: ...

class PeerMap(_message.Message):
    __slots__ = ("world_size", "endpoints", "first_rank", "size", "parent", "children")
    class EndpointsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Endpoint
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Endpoint, _Mapping]] = ...) -> None: ...
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    world_size: int
    endpoints: _containers.MessageMap[int, Endpoint]
    first_rank: int
    size: int
    parent: int
    children: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, world_size: _Optional[int] = ..., endpoints: _Optional[_Mapping[int, Endpoint]] = ..., first_rank: _Optional[int] = ..., size: _Optional[int] = ..., parent: _Optional[int] = ..., children: _Optional[_Iterable[int]] = ...) -> None: ...

class SavedSnapshot(_message.Message):
    __slots__ = ("snapshot", "rank_files", "directory")
    class RankFilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: FileLocation
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[FileLocation, _Mapping]] = ...) -> None: ...
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    RANK_FILES_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    snapshot: HeldSnapshot
    rank_files: _containers.MessageMap[int, FileLocation]
    directory: Endpoint
    def __init__(self, snapshot: _Optional[_Union[HeldSnapshot, _Mapping]] = ..., rank_files: _Optional[_Mapping[int, FileLocation]] = ..., directory: _Optional[_Union[Endpoint, _Mapping]] = ...) -> None: ...

class FileLocation(_message.Message):
    __slots__ = ("snapshot_server", "size", "region")
    SNAPSHOT_SERVER_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    snapshot_server: Endpoint
    size: int
    region: int
    def __init__(self, snapshot_server: _Optional[_Union[Endpoint, _Mapping]] = ..., size: _Optional[int] = ..., region: _Optional[int] = ...) -> None: ...

class StepActions(_message.Message):
    __slots__ = ("bits",)
    BITS_FIELD_NUMBER: _ClassVar[int]
    bits: int
    def __init__(self, bits: _Optional[int] = ...) -> None: ...

class ListSaved(_message.Message):
    __slots__ = ("serial", "from_disk", "no_newer", "finish_writes", "final_snapshot", "keep")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    FROM_DISK_FIELD_NUMBER: _ClassVar[int]
    NO_NEWER_FIELD_NUMBER: _ClassVar[int]
    FINISH_WRITES_FIELD_NUMBER: _ClassVar[int]
    FINAL_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    serial: int
    from_disk: bool
    no_newer: str
    finish_writes: bool
    final_snapshot: FinalSnapshot
    keep: int
    def __init__(self, serial: _Optional[int] = ..., from_disk: bool = ..., no_newer: _Optional[str] = ..., finish_writes: bool = ..., final_snapshot: _Optional[_Union[FinalSnapshot, _Mapping]] = ..., keep: _Optional[int] = ...) -> None: ...

class FinalSnapshot(_message.Message):
    __slots__ = ("commit_index", "step", "transfers", "writers")
    class WritersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    commit_index: int
    step: int
    transfers: _containers.RepeatedCompositeFieldContainer[Transfer]
    writers: _containers.ScalarMap[int, int]
    def __init__(self, commit_index: _Optional[int] = ..., step: _Optional[int] = ..., transfers: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ..., writers: _Optional[_Mapping[int, int]] = ...) -> None: ...

class ReportFromMemory(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Persist(_message.Message):
    __slots__ = ("saved", "destination")
    SAVED_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    saved: SavedSnapshot
    destination: Destination
    def __init__(self, saved: _Optional[_Union[SavedSnapshot, _Mapping]] = ..., destination: _Optional[_Union[Destination, str]] = ...) -> None: ...

class Endpoint(_message.Message):
    __slots__ = ("address", "port")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    address: str
    port: int
    def __init__(self, address: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("donor", "receiver", "parts", "other_donors")
    DONOR_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    OTHER_DONORS_FIELD_NUMBER: _ClassVar[int]
    donor: int
    receiver: int
    parts: _containers.RepeatedScalarFieldContainer[int]
    other_donors: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, donor: _Optional[int] = ..., receiver: _Optional[int] = ..., parts: _Optional[_Iterable[int]] = ..., other_donors: _Optional[_Iterable[int]] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Probe(_message.Message):
    __slots__ = ("all_stacks", "stack_query", "answer_after")
    ALL_STACKS_FIELD_NUMBER: _ClassVar[int]
    STACK_QUERY_FIELD_NUMBER: _ClassVar[int]
    ANSWER_AFTER_FIELD_NUMBER: _ClassVar[int]
    all_stacks: bool
    stack_query: int
    answer_after: float
    def __init__(self, all_stacks: bool = ..., stack_query: _Optional[int] = ..., answer_after: _Optional[float] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("event", "fields_json", "sentence", "for_rank_log")
    class ForRankLogEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    EVENT_FIELD_NUMBER: _ClassVar[int]
    FIELDS_JSON_FIELD_NUMBER: _ClassVar[int]
    SENTENCE_FIELD_NUMBER: _ClassVar[int]
    FOR_RANK_LOG_FIELD_NUMBER: _ClassVar[int]
    event: str
    fields_json: str
    sentence: str
    for_rank_log: _containers.ScalarMap[int, str]
    def __init__(self, event: _Optional[str] = ..., fields_json: _Optional[str] = ..., sentence: _Optional[str] = ..., for_rank_log: _Optional[_Mapping[int, str]] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("exit_code", "verdict", "cause", "saved", "cause_exit_code", "ato_counts", "out_of_time")
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    CAUSE_EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    ATO_COUNTS_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_TIME_FIELD_NUMBER: _ClassVar[int]
    exit_code: int
    verdict: _containers.RepeatedScalarFieldContainer[str]
    cause: Fault
    saved: WrittenCheckpoint
    cause_exit_code: int
    ato_counts: AtoCounts
    out_of_time: bool
    def __init__(self, exit_code: _Optional[int] = ..., verdict: _Optional[_Iterable[str]] = ..., cause: _Optional[_Union[Fault, _Mapping]] = ..., saved: _Optional[_Union[WrittenCheckpoint, _Mapping]] = ..., cause_exit_code: _Optional[int] = ..., ato_counts: _Optional[_Union[AtoCounts, _Mapping]] = ..., out_of_time: bool = ...) -> None: ...

class BuddyDelivery(_message.Message):
    __slots__ = ("agent", "rank", "snapshot", "keep")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    agent: str
    rank: int
    snapshot: HeldSnapshot
    keep: int
    def __init__(self, agent: _Optional[str] = ..., rank: _Optional[int] = ..., snapshot: _Optional[_Union[HeldSnapshot, _Mapping]] = ..., keep: _Optional[int] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("generation", "environment", "injections", "address", "peer_secret", "local_rank", "memory_nodes", "runs_in_our_python", "dry_run", "schedule", "stop_signals", "log_folder", "preliminary", "rank_variables")
    class EnvironmentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    INJECTIONS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PEER_SECRET_FIELD_NUMBER: _ClassVar[int]
    LOCAL_RANK_FIELD_NUMBER: _ClassVar[int]
    MEMORY_NODES_FIELD_NUMBER: _ClassVar[int]
    RUNS_IN_OUR_PYTHON_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    STOP_SIGNALS_FIELD_NUMBER: _ClassVar[int]
    LOG_FOLDER_FIELD_NUMBER: _ClassVar[int]
    PRELIMINARY_FIELD_NUMBER: _ClassVar[int]
    RANK_VARIABLES_FIELD_NUMBER: _ClassVar[int]
    generation: int
    environment: _containers.ScalarMap[str, bytes]
    injections: _containers.RepeatedCompositeFieldContainer[Injection]
    address: str
    peer_secret: bytes
    local_rank: int
    memory_nodes: _containers.RepeatedScalarFieldContainer[int]
    runs_in_our_python: bool
    dry_run: bool
    schedule: Schedule
    stop_signals: _containers.RepeatedScalarFieldContainer[int]
    log_folder: bytes
    preliminary: bool
    rank_variables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, generation: _Optional[int] = ..., environment: _Optional[_Mapping[str, bytes]] = ..., injections: _Optional[_Iterable[_Union[Injection, _Mapping]]] = ..., address: _Optional[str] = ..., peer_secret: _Optional[bytes] = ..., local_rank: _Optional[int] = ..., memory_nodes: _Optional[_Iterable[int]] = ..., runs_in_our_python: bool = ..., dry_run: bool = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., stop_signals: _Optional[_Iterable[int]] = ..., log_folder: _Optional[bytes] = ..., preliminary: bool = ..., rank_variables: _Optional[_Iterable[str]] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("commit_index", "step", "to_disk", "size", "id", "keep")
    COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TO_DISK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    commit_index: int
    step: int
    to_disk: bool
    size: int
    id: int
    keep: int
    def __init__(self, commit_index: _Optional[int] = ..., step: _Optional[int] = ..., to_disk: bool = ..., size: _Optional[int] = ..., id: _Optional[int] = ..., keep: _Optional[int] = ...) -> None: ...

class SnapshotGrant(_message.Message):
    __slots__ = ("region", "held", "user_folder", "holdings")
    REGION_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    USER_FOLDER_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    region: int
    held: int
    user_folder: bytes
    holdings: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, region: _Optional[int] = ..., held: _Optional[int] = ..., user_folder: _Optional[bytes] = ..., holdings: _Optional[_Iterable[int]] = ...) -> None: ...

class SnapshotDone(_message.Message):
    __slots__ = ("id", "seconds", "error", "disk_error")
    ID_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DISK_ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    seconds: float
    error: str
    disk_error: str
    def __init__(self, id: _Optional[int] = ..., seconds: _Optional[float] = ..., error: _Optional[str] = ..., disk_error: _Optional[str] = ...) -> None: ...

class HandOver(_message.Message):
    __slots__ = ("commit_index", "user_folder", "parts")
    COMMIT_INDEX_FIELD_NUMBER: _ClassVar[int]
    USER_FOLDER_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    commit_index: int
    user_folder: bytes
    parts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, commit_index: _Optional[int] = ..., user_folder: _Optional[bytes] = ..., parts: _Optional[_Iterable[int]] = ...) -> None: ...

class HandedOver(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CoordinatorRequest(_message.Message):
    __slots__ = ("service",)
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    service: Endpoint
    def __init__(self, service: _Optional[_Union[Endpoint, _Mapping]] = ...) -> None: ...

class Coordinator(_message.Message):
    __slots__ = ("endpoint", "error")
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    endpoint: Endpoint
    error: str
    def __init__(self, endpoint: _Optional[_Union[Endpoint, _Mapping]] = ..., error: _Optional[str] = ...) -> None: ...

class Injection(_message.Message):
    __slots__ = ("kind", "rank", "step")
    KIND_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    kind: str
    rank: int
    step: int
    def __init__(self, kind: _Optional[str] = ..., rank: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Modules(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Preload(_message.Message):
    __slots__ = ("modules", "compiler", "presets", "frameworks", "libraries", "later_libraries", "rank_variables")
    class PresetsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODULES_FIELD_NUMBER: _ClassVar[int]
    COMPILER_FIELD_NUMBER: _ClassVar[int]
    PRESETS_FIELD_NUMBER: _ClassVar[int]
    FRAMEWORKS_FIELD_NUMBER: _ClassVar[int]
    LIBRARIES_FIELD_NUMBER: _ClassVar[int]
    LATER_LIBRARIES_FIELD_NUMBER: _ClassVar[int]
    RANK_VARIABLES_FIELD_NUMBER: _ClassVar[int]
    modules: _containers.RepeatedScalarFieldContainer[str]
    compiler: bool
    presets: _containers.ScalarMap[str, str]
    frameworks: _containers.RepeatedScalarFieldContainer[str]
    libraries: _containers.RepeatedCompositeFieldContainer[LibraryImport]
    later_libraries: LibraryImport
    rank_variables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, modules: _Optional[_Iterable[str]] = ..., compiler: bool = ..., presets: _Optional[_Mapping[str, str]] = ..., frameworks: _Optional[_Iterable[str]] = ..., libraries: _Optional[_Iterable[_Union[LibraryImport, _Mapping]]] = ..., later_libraries: _Optional[_Union[LibraryImport, _Mapping]] = ..., rank_variables: _Optional[_Iterable[str]] = ...) -> None: ...

class LibraryImport(_message.Message):
    __slots__ = ("names", "variables", "unknown_variables", "after_seeding", "as_attribute")
    class VariablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAMES_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_VARIABLES_FIELD_NUMBER: _ClassVar[int]
    AFTER_SEEDING_FIELD_NUMBER: _ClassVar[int]
    AS_ATTRIBUTE_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    variables: _containers.ScalarMap[str, str]
    unknown_variables: _containers.RepeatedScalarFieldContainer[str]
    after_seeding: bool
    as_attribute: bool
    def __init__(self, names: _Optional[_Iterable[str]] = ..., variables: _Optional[_Mapping[str, str]] = ..., unknown_variables: _Optional[_Iterable[str]] = ..., after_seeding: bool = ..., as_attribute: bool = ...) -> None: ...

class ForkServerRequest(_message.Message):
    __slots__ = ("import_modules", "fork")
    IMPORT_MODULES_FIELD_NUMBER: _ClassVar[int]
    FORK_FIELD_NUMBER: _ClassVar[int]
    import_modules: Modules
    fork: Fork
    def __init__(self, import_modules: _Optional[_Union[Modules, _Mapping]] = ..., fork: _Optional[_Union[Fork, _Mapping]] = ...) -> None: ...

class Fork(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ForkServerReply(_message.Message):
    __slots__ = ("pid", "error", "cold_start")
    PID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    COLD_START_FIELD_NUMBER: _ClassVar[int]
    pid: int
    error: str
    cold_start: str
    def __init__(self, pid: _Optional[int] = ..., error: _Optional[str] = ..., cold_start: _Optional[str] = ...) -> None: ...
