"""A host's steps into the job, in their order: health checks, its hello, its slot, and its saved state."""

import asyncio
import socket
from importlib.metadata import version

from rankguard.errors import UsageError
from rankguard.faults.phrases import count, rank_list
from rankguard.launcher.agent.context import AgentContext
from rankguard.launcher.agent.shutdown import CONTROLLER_SECONDS
from rankguard.launcher.config.options import Options
from rankguard.launcher.controller.placement import ranks_on
from rankguard.launcher.health.user_check import check_health
from rankguard.launcher.logs.job_log import JobLog, printable
from rankguard.launcher.system.store_port import StorePort
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL
from rankguard.proto.events import JobStartedEvent

_TASK_CHARACTERS = 200


def announce_job(options: Options, job_log: JobLog) -> None:
    layout = options.layout
    name = options.task.name
    if layout.is_dry_run:
        what = f"dry run of {name} as {rank_list(layout.ranks)} of {layout.world_size}, with no peers"
    else:
        here = f", {layout.local_size} of them here" if layout.local_size < layout.world_size else ""
        what = f"running {name} on {count(layout.world_size, 'rank')}{here}; fault modes: {options.modes}"
    event = JobStartedEvent(script=name, world_size=layout.world_size, modes=options.modes.enabled)
    job_log.event(event, f"{what}; logs in {job_log.folder}")
    for warning in options.warnings:
        job_log.warn(warning)


async def check_host(context: AgentContext) -> None:
    """Raises HostLeaving if a GPU or the user's --health_check fails."""
    await context.pool.gpus.admit()
    if command := context.options.health.command:
        await check_health(command, context.options.rendezvous.arrival_seconds, context.process_tree, context.job_log)


def take_address(context: AgentContext, own_address: str) -> None:
    """Unless the user named one, this host's address is the one from which it first reached the controller."""
    context.options = context.options.with_address(context.options.rendezvous.address or own_address)
    rendezvous = context.options.rendezvous
    context.store_port = StorePort(rendezvous.address, rendezvous.store_port)
    context.pool.next_store_port = context.store_port.number
    context.address_file.publish(context.client.endpoint, rendezvous.tls.authority)


def hello(context: AgentContext) -> pb.Hello:
    options = context.options
    layout = options.layout
    job_log = context.job_log
    return pb.Hello(
        protocol=PROTOCOL,
        version=version("rankguard"),
        agent=context.placement.agent,
        host=socket.gethostname(),
        address=options.rendezvous.address,
        size=len(layout.ranks),
        node=None if layout.is_dry_run else layout.node,
        first_rank=layout.ranks.start if layout.is_dry_run else 0,
        log_dir=printable(str(job_log.folder)) if job_log.keeps_logs else "",
        log_stem=options.log_stem,
        log_identity=job_log.identity,
        snapshot_server_port=context.snapshots.snapshot_server_port if options.rendezvous.multi_host else 0,
        store_port=context.pool.next_store_port,
        runs_controller=context.controller_process.runs,
        failover_record=context.failover_record.for_hello(),
        job=_job_spec(options),
    )


def take_slot(context: AgentContext, index: int) -> None:
    membership = context.placement.membership
    context.options = context.options.with_slot(ranks_on(context.placement.slot), index, membership.slot_count)
    context.pool.take_slot(context.options, membership.fresh)


async def prepare(context: AgentContext, fresh: bool, was_spare: bool) -> None:
    """Does what must precede the start of the ranks. `fresh` is false if this host joins a running job."""
    protection = context.options.protection
    multi_host = context.options.rendezvous.multi_host
    try:
        if protection.named_folder or protection.resume_from or multi_host:
            await context.snapshots.open(fresh)
    except UsageError as error:
        if fresh and multi_host:  # if it just left, the others would wait for a new host
            context.client.send(pb.AgentMessage(cannot_start=pb.CannotStart(reason=printable(str(error)))))
            await asyncio.sleep(CONTROLLER_SECONDS)  # the order to end cuts this short
        raise
    if was_spare:
        await check_host(context)
    context.prepared.set()


def _job_spec(options: Options) -> pb.JobSpec:
    layout = options.layout
    rendezvous = options.rendezvous
    job = pb.JobSpec(
        world_size=len(layout.ranks) if layout.is_dry_run else layout.world_size,
        max_restarts=options.max_restarts,
        modes=options.modes.enabled,
        uses_api=options.uses_api,
        injects=bool(options.injections),
        imports_api=options.imports_api,
        arrival_seconds=rendezvous.arrival_seconds,
        dry_run=layout.is_dry_run,
        spares=rendezvous.spares,
        host_seconds=rendezvous.host_seconds,
        run_id=rendezvous.run_id,
        task=printable(options.task.name)[-_TASK_CHARACTERS:],
    )
    job.MergeFrom(options.protection.job)
    return job
