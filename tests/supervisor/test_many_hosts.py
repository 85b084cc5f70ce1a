"""A large job's controller: what it sends must not grow with the square of its hosts, and it may fall behind."""

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL
from rankguard.supervisor.core import Core


def start(hosts, core=None):
    """The orders of a job's start, each with the agents that get it."""
    core = core or Core()
    job = pb.JobSpec(world_size=hosts, uses_api=True, host_seconds=2.5)
    sent = []
    hellos = (pb.Hello(protocol=PROTOCOL, agent=str(node), node=node, size=1, job=job) for node in range(hosts))
    for node, hello in enumerate(hellos):
        orders = core.handle(pb.AgentMessage(hello=hello), 0, str(node))
        sent += [(order, list(order.agents) or list(map(str, range(node + 1)))) for order in orders]
    for node in range(hosts):
        orders = core.handle(pb.AgentMessage(report=pb.Report(rank=node, started=pb.Started())), 0, str(node))
        sent += [(order, list(order.agents) or list(map(str, range(hosts)))) for order in orders]
    return sent


def test_each_further_host_costs_a_few_messages():
    small, large = (sum(len(agents) for _, agents in start(hosts)) for hosts in (100, 200))
    assert large - small < 100 * 15


def test_all_get_their_slots_and_the_first_hears_of_every_rank():
    sent = start(100)
    for body in ("controller_state", "start"):
        assert [len(agents) for order, agents in sent if order.HasField(body)] == [100]
    assert [len(agents) for order, agents in sent if order.membership.slots] == [100]
    assert [agents for order, agents in sent if order.notice.event == "worker_started"][1:] == [
        ["0", str(node)] for node in range(1, 100)
    ]


def lost_at(now, heard):
    """The hosts of a hundred that are given up, if these were last heard at these times and the rest at 0."""
    core = Core()
    start(100, core)
    for node, time in heard.items():
        core.handle(pb.AgentMessage(health=pb.HealthBatch()), time, str(node))
    return [int(order.agents[0]) for order in core.tick(now) if order.HasField("refusal")]


def test_hosts_that_are_silent_while_most_speak_are_lost_on_time():
    heard = dict.fromkeys(range(3, 100), 2.0)
    assert (lost_at(2.4, heard), lost_at(2.6, heard)) == ([], [0, 1, 2])


def test_a_controller_that_has_read_few_hosts_lately_gives_none_up_yet():
    assert lost_at(8, dict.fromkeys(range(20), 7.9)) == []


def test_most_hosts_can_be_lost_at_once_all_the_same():
    assert lost_at(33, dict.fromkeys(range(20), 32.9)) == list(range(20, 100))
