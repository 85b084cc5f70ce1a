"""The agent of one host: carries out the controller's orders, and tells it what the local ranks do."""

import asyncio
import resource
import signal
import socket
from collections.abc import Coroutine

from rankguard.errors import UsageError
from rankguard.faults.wording import count
from rankguard.launcher.controller_link import ControllerLink, ControllerLost, start_controller
from rankguard.launcher.journal import Journal
from rankguard.launcher.linux import adopt_orphans
from rankguard.launcher.local_rank import LocalRank
from rankguard.launcher.options import Options
from rankguard.launcher.processes import Family, kill_descendants
from rankguard.launcher.spawner import Spawner
from rankguard.proto import control_pb2 as pb
from rankguard.proto.token import peer_secret

_HEALTH_SECONDS = 0.25
_GRACE_SECONDS = 1.0
_GRACE_AFTER_SIGNAL_SECONDS = 10.0
_DESCRIPTORS_PER_RANK = 10


def run_job(options: Options, uses_api: bool, token: str) -> int:
    """Runs the job to its end, and returns the exit code."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 256 + _DESCRIPTORS_PER_RANK * options.world_size
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))
    journal = Journal(options.log_dir, range(options.world_size))
    adopt_orphans()
    try:
        end = asyncio.run(_supervise(options, uses_api, token, journal))
    finally:
        kill_descendants()
    for line in end.verdict:
        journal.say(line)
    return end.exit_code


async def _supervise(options: Options, uses_api: bool, token: str, journal: Journal) -> pb.End:
    agent = Agent(options, token, journal)
    try:
        end = await agent.serve(uses_api)
    except (UsageError, ControllerLost) as error:
        end = pb.End(exit_code=2 if isinstance(error, UsageError) else 1)
        if isinstance(error, ControllerLost):
            end.verdict.append(f"  log:     {options.log_dir / 'scheduler.log'}")
        sentence = f"job ended with exit code {end.exit_code}: {error}"
        journal.event("job_ended", sentence, exit_code=end.exit_code, reason=str(error), goodput=None)
    await agent.end_workers(end.exit_code)
    return end


class Agent:
    def __init__(self, options: Options, token: str, journal: Journal) -> None:
        self._token = token
        self._options = options
        self._journal = journal
        self._family = Family()
        self._controller = ControllerLink()
        self._tasks: set[asyncio.Task[None]] = set()
        self._outcome: asyncio.Future[pb.End] = asyncio.get_running_loop().create_future()
        self._spawner = Spawner(options, self._family, journal, self._background)
        self._store_ports: dict[int, int] = {}
        self._ranks = {
            number: LocalRank(number, [i for i in options.injections if i.rank == number], journal, self._report)
            for number in range(options.world_size)
        }

    async def serve(self, uses_api: bool) -> pb.End:
        options = self._options
        self._journal.event(
            "job_started",
            f"running {options.script} on {count(options.world_size, 'rank')}; fault modes: {options.modes}; "
            f"logs in {options.log_dir}",
            script=options.script,
            world_size=options.world_size,
            modes=options.modes.enabled,
        )
        job = pb.JobSpec(
            world_size=options.world_size,
            max_restarts=options.max_restarts,
            modes=options.modes.enabled,
            uses_api=uses_api,
        )
        hello = pb.Hello(
            host=socket.gethostname(),
            address=options.address,
            ranks=self._ranks,
            log_dir=str(options.log_dir),
            job=job,
        )
        self._controller.send(pb.AgentMessage(hello=hello))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                message = pb.AgentMessage(signalled=pb.Signalled(signal=number))
                asyncio.get_running_loop().add_signal_handler(number, self._controller.send, message)
        self._background(self._follow_orders())
        self._background(self._watch_health())
        return await self._outcome

    async def end_workers(self, exit_code: int) -> None:
        for task in self._tasks:
            task.cancel()
        self._journal.show_workers = False
        grace = _GRACE_AFTER_SIGNAL_SECONDS if exit_code > 128 else _GRACE_SECONDS
        await asyncio.gather(*(rank.end_process(grace) for rank in self._ranks.values()))

    async def _follow_orders(self) -> None:
        endpoint = await start_controller(self._options, self._token, self._family, self._journal)
        end = pb.End()
        async for order in self._controller.orders(endpoint, self._token):
            ranks = [self._ranks[number] for number in order.ranks or self._ranks if number in self._ranks]
            match order.WhichOneof("body"):
                case "notice":
                    if order.notice.event == "job_ended":
                        self._note_unstruck_injections()
                        self._journal.show_workers = False
                    self._journal.record(order.notice, order.generation)
                case "start":
                    for rank in ranks:
                        self._background(self._start(rank, order))
                case "end":
                    end = order.end
                case _:
                    for rank in ranks:
                        rank.send(order)
        self._outcome.set_result(end)

    async def _start(self, rank: LocalRank, order: pb.Order) -> None:
        await rank.end_process()
        variables = {
            "MASTER_PORT": self._store_port(order.start.restart_count),
            "TORCHELASTIC_RESTART_COUNT": order.start.restart_count,
            "TORCHELASTIC_MAX_RESTARTS": order.start.max_restarts,
        }
        assignment = pb.Assignment(
            generation=order.generation, address=self._options.address, peer_secret=peer_secret(self._token)
        )
        rank.seat(await self._spawner.take(), assignment, variables)

    def _store_port(self, restart_count: int) -> int:
        """For a script that forms its own group: a free port, and a new one for each restart."""
        if restart_count not in self._store_ports:
            with socket.create_server((self._options.address, 0), family=self._options.family) as probe:
                self._store_ports[restart_count] = probe.getsockname()[1]
        return self._store_ports[restart_count]

    def _report(self, report: pb.Report) -> None:
        if report.HasField("imported"):
            self._background(self._spawner.learn(report.imported.names))
            return
        if report.WhichOneof("body") in ("fault", "exited", "finished", "ready"):
            self._send_health()  # the controller judges these by how far the job had come
        self._controller.send(pb.AgentMessage(report=report))

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            self._send_health()
            self._family.reap_orphans()

    def _send_health(self) -> None:
        batch = pb.HealthBatch(ranks=[rank.health() for rank in self._ranks.values()])
        self._controller.send(pb.AgentMessage(health=batch))

    def _note_unstruck_injections(self) -> None:
        for rank in self._ranks.values():
            for left in rank.injections:
                self._journal.warn(f"--inject {left.kind}:{left.rank}:{left.step} never struck: no such step ran")

    def _background(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_done)

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._outcome.done():
            self._outcome.set_exception(error)
