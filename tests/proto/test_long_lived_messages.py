"""protobuf frees nothing that a message has held until the message itself goes, so none may be rewritten for ever."""

import psutil

from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.job.incident_history import IncidentRecorder

TEXT = "x" * (1 << 20)
TIMES = 200


def copies_kept_by(action):
    before = psutil.Process().memory_info().rss
    for _ in range(TIMES):
        action()
    return (psutil.Process().memory_info().rss - before) / len(TEXT)


def test_an_agent_keeps_only_the_last_controller_state_and_membership():
    failover_record = FailoverRecorder()
    controller_state = pb.ControllerState(job=pb.JobSpec(task=TEXT))
    membership = pb.Membership(log_writers=[TEXT])
    assert copies_kept_by(lambda: failover_record.note_order(pb.Order(controller_state=controller_state))) < TIMES / 10
    assert copies_kept_by(lambda: failover_record.note_order(pb.Order(membership=membership))) < TIMES / 10
    assert (failover_record.for_hello().controller_state, failover_record.for_hello().membership) == (
        controller_state,
        membership,
    )


def test_the_incident_history_keeps_only_the_last_checkpoint():
    incident_history = IncidentRecorder()
    stored = pb.SaveResult(on_disk=True, path=TEXT)
    resumed = pb.Order(
        notice=pb.Notice(event="resumed", fields_json=f'{{"step": 1, "source": "checkpoint", "path": "{TEXT}"}}')
    )
    assert copies_kept_by(lambda: incident_history.note_save_result(stored, 0.0)) < TIMES / 10
    assert copies_kept_by(lambda: incident_history.note_order(resumed, 0.0)) < TIMES / 10
    assert incident_history.shifted_by(0).checkpoints == TIMES
