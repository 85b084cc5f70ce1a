"""Passes each order about this host's ranks to the worker pool, to the snapshot manager, or to the workers."""

import time
from collections.abc import Awaitable, Collection

from rankguard.launcher.agent.context import AgentContext
from rankguard.launcher.workers.pool import WorkerPool
from rankguard.launcher.workers.stack_probe import group_by_stack
from rankguard.proto import control_pb2 as pb


def carry_out(context: AgentContext, order: pb.Order, working: Collection[int]) -> None:
    """`working` are the ranks that were in a group when the order came."""
    pool = context.pool
    match order.WhichOneof("body"):
        case "start":
            _use_store_port(context, order.start)
            if pool.named_in(order):
                pool.start(order, context.peer_secret, context.prepared)
        case "stop":
            pool.stop(order, working)
        case "probe" if order.probe.stack_query:
            _reply(context, _stacks(pool, order.probe))
        case "probe":
            _reply(context, pool.probe(order.probe))
        case "actions":
            if 0 in pool.ranks:
                pool.ranks[0].page.request_actions(order.actions.bits)
        case "hold_time_limits":
            for rank in pool.ranks.values():
                rank.page.limits_held_until = time.monotonic() + order.hold_time_limits.seconds
        case "list_saved":
            _reply(context, context.snapshots.list_saved(order, context.prepared))
        case "persist":
            _reply(context, context.snapshots.persist(order.persist))
        case "report_from_memory":
            pool.cancel_starts(order)
            context.tasks.start(context.snapshots.report_from_memory(order))
        case "form":
            context.snapshots.complete_form(order)
            pool.forward(order)
        case _:
            pool.forward(order)


def _use_store_port(context: AgentContext, start: pb.Start) -> None:
    port = context.store_port
    if port is None or start.kill_only:
        return
    if context.options.uses_api:
        port.release()
    else:
        port.renew()
    context.pool.next_store_port = port.number
    context.pool.send_health()


def _reply(context: AgentContext, answer: Awaitable[pb.AgentMessage]) -> None:
    send = context.client.reply_later()

    async def send_when_ready() -> None:
        send(await answer)

    context.tasks.start(send_when_ready())


async def _stacks(pool: WorkerPool, probe: pb.Probe) -> pb.AgentMessage:
    groups = group_by_stack((await pool.probe(probe)).probe_results.ranks)
    return pb.AgentMessage(stacks=pb.Stacks(stack_query=probe.stack_query, groups=groups))
