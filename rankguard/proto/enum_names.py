"""What the event log, the metrics and `rankguard status` call the members of protobuf enums. These words are public."""

from rankguard.proto import control_pb2 as pb

STAGE_NAMES: dict[int, str] = {
    pb.STOP: "stop",
    pb.CLEAN: "clean",
    pb.REBUILD_GROUP: "rebuild_group",
    pb.REPAIR: "repair",
    pb.RESUME: "resume",
}

PHASE_NAMES: dict[int, str] = {
    pb.SETUP: "setup",
    pb.LOAD: "load",
    pb.STEP: "step",
    pb.WORK: "work",
    pb.VOTE: "gate",
    pb.UPDATE: "update",
    pb.TAIL: "tail",
    pb.RECOVERY: "recovery",
    pb.SAVING: "saving",
    pb.PAUSED: "paused",
}
