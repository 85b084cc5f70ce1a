"""What the agents of a large job say, as far as one kill needs."""

from rankguard.common.modes import MODES
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL

VICTIM, HOST_TIMEOUT = 1, 2.5
KILLED = pb.Exited(code=-9, fault=pb.Fault(kind="exit", message="killed by SIGKILL"))


def hello(node, size, hosts):
    job = pb.JobSpec(world_size=size * hosts, modes=MODES, uses_api=True, host_seconds=HOST_TIMEOUT)
    names = {"agent": f"agent{node}", "host": f"host{node}", "address": "127.0.0.1"}
    return pb.AgentMessage(hello=pb.Hello(protocol=PROTOCOL, node=node, size=size, job=job, **names))


def ready(mark, has_copy):
    copies = [pb.Copy(mark=mark, step=mark - 1, effect=1, parts=[pb.Part(digests={"model": 1, "optimizer": 2})])]
    return pb.Ready(copies=copies * bool(mark and has_copy), own_marks=[mark] * bool(mark), pristine=not has_copy)


def answers(order, ranks, mark):
    """What the agent of these ranks says to an order."""

    def report(rank, **body):
        return pb.AgentMessage(report=pb.Report(rank=rank, generation=order.generation, **body))

    match order.WhichOneof("body"):
        case "start":
            for rank in ranks if len(order.ranks) > 1 else set(order.ranks).intersection(ranks):
                yield from (report(rank, started=pb.Started(pid=1)), report(rank, ready=ready(mark, False)))
        case "stop":
            for rank in set(ranks) - {VICTIM}:
                yield report(rank, halted=pb.Halted(passed=mark))
                yield from (report(rank, reached=pb.Reached(stage=pb.STOP)), report(rank, ready=ready(mark, True)))
        case "form":
            for rank in ranks:
                yield from (report(rank, reached=pb.Reached(stage=s)) for s in (pb.REBUILD_GROUP, pb.REPAIR, pb.RESUME))
        case "recall":
            yield pb.AgentMessage(recalled=pb.Recalled(serial=order.recall.serial))
