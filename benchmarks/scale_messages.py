"""The messages of a large job's agents, as far as the recovery from one kill needs them."""

from rankguard.common.modes import MODES
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL

KILLED_RANK = 1
HOST_TIMEOUT = 2.5
COMMIT_INDEX = 5  # of all ranks at the kill
KILLED = pb.Exited(code=-9, fault=pb.Fault(kind="exit", message="killed by SIGKILL"))


def hello(node, size, hosts):
    job = pb.JobSpec(world_size=size * hosts, modes=MODES, uses_api=True, host_seconds=HOST_TIMEOUT)
    names = {"agent": f"agent{node}", "host": f"host{node}", "address": "127.0.0.1"}
    return pb.AgentMessage(hello=pb.Hello(protocol=PROTOCOL, node=node, size=size, job=job, **names))


def ready(commit_index, has_copy):
    copies = [
        pb.CopySummary(
            commit_index=commit_index,
            step=commit_index - 1,
            effect=1,
            parts=[pb.PartSummary(digests={"model": 1, "optimizer": 2})],
        )
    ]
    return pb.Ready(
        copies=copies if commit_index and has_copy else [],
        own_commits=[commit_index] if commit_index else [],
        pristine=not has_copy,
    )


def answers(order, ranks, commit_index):
    """What the agent of these ranks says to an order."""

    def report(rank, **body):
        return pb.AgentMessage(report=pb.Report(rank=rank, generation=order.generation, **body))

    match order.WhichOneof("body"):
        case "start":
            for rank in ranks if len(order.ranks) > 1 else set(order.ranks).intersection(ranks):
                yield from (report(rank, started=pb.Started(pid=1)), report(rank, ready=ready(commit_index, False)))
        case "stop":
            for rank in set(ranks) - {KILLED_RANK}:
                yield report(rank, halted=pb.Halted(passed=commit_index))
                yield from (
                    report(rank, stage_done=pb.StageDone(stage=pb.STOP)),
                    report(rank, ready=ready(commit_index, True)),
                )
        case "form":
            for rank in ranks:
                yield from (
                    report(rank, stage_done=pb.StageDone(stage=s)) for s in (pb.REBUILD_GROUP, pb.REPAIR, pb.RESUME)
                )
        case "list_saved":
            yield pb.AgentMessage(saved_list=pb.SavedList(serial=order.list_saved.serial))
