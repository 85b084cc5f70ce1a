"""Whether a Schedule has audits, which the controller and the workers must decide alike."""

from rankguard.proto import control_pb2 as pb


def has_audits(schedule: pb.Schedule) -> bool:
    return bool(schedule.audit_auto or schedule.audit_steps or schedule.audit_seconds)
