"""Acts on the health of this host's GPUs: lets the host join, has a process replaced, or takes the host out."""

import asyncio
import math
import os
import socket
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Protocol

from rankguard.faults import xids
from rankguard.faults.kinds import FaultKind
from rankguard.faults.xids import XidAction
from rankguard.launcher.config.options import Options
from rankguard.launcher.controller.stream import HostLeaving
from rankguard.launcher.health import visible_gpus
from rankguard.launcher.health.nvml_client import NvmlClient, has_nvml
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.system.asyncio_tasks import AgentTasks
from rankguard.launcher.system.processes import ChildProcess, ProcessTree
from rankguard.proto import control_pb2 as pb
from rankguard.proto.security.token import TOKEN_VARIABLE
from rankguard.proto.status_page import StatusPage

# One failure raises several Xids, and the process that it hit mostly reports it too, with the script's traceback.
_BURST_SECONDS = 1.0
_REPEAT_SECONDS = 3600.0  # a link that has worked for that long since its last error is not broken
_HINT = f"have the GPU reset, or leave it out of {visible_gpus.VARIABLE}"


class WatchedRank(Protocol):
    """What the monitor needs to know of a rank on this host."""

    number: int
    page: StatusPage

    @property
    def child(self) -> ChildProcess | None: ...

    @property
    def supervised(self) -> bool: ...


class GpuMonitor:
    def __init__(
        self,
        options: Options,
        job_log: JobLog,
        process_tree: ProcessTree,
        tasks: AgentTasks,
        ranks: Mapping[int, WatchedRank],
        report: Callable[[pb.Report], None],
        on_failure: Callable[[str], Coroutine[None, None, None]],
    ) -> None:
        self._options = options
        self._job_log = job_log
        self._process_tree = process_tree
        self._tasks = tasks
        self._ranks = ranks
        self._report = report
        self._on_failure = on_failure
        self._nvml: NvmlClient | None = None  # None if there is nothing to watch
        self._names: list[str] = []
        self._lock = asyncio.Lock()
        self._bursts: set[int] = set()  # GPUs, by position
        self._link_errors: dict[int, float] = {}  # when each GPU last had one
        self._asking: dict[int, str] = {}  # the Xid about which the driver is being asked, by GPU
        self._is_check_queued = False
        self._early_xids: list[tuple[int, int]] = []
        self._admitted = False
        self._leaving = False
        self._problem = ""  # why this host cannot go on
        self._failed_gpu: int | None = None  # the GPU that has it, if that is known

    async def admit(self) -> None:
        """Before the host joins. Raises HostLeaving."""
        if not self._admitted:
            self._start_nvml()
        await self._examine()
        if self._problem:
            raise HostLeaving(1, f"this host failed its GPU check: {self._problem}; {_HINT}")
        self._admitted = True
        if early := self._early_xids:
            self._early_xids = []
            self._on_xids(early)

    async def check(self) -> None:
        """After a fault. If the host has to leave, it does not return, so that no process starts there."""
        await self._examine()
        if self._leaving:
            await asyncio.Future()

    def note_started(self, number: int) -> None:
        """The controller does not listen to a rank that it is replacing, so it may have missed the fault."""
        if self._problem and not self._leaving and (rank := self._ranks[number]) in self._affected_ranks():
            self._report_fault(rank, self._problem, final=True)

    def _start_nvml(self) -> None:
        options = self._options
        environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        script_environment = environment | options.scan.presets
        listed = script_environment.get(visible_gpus.VARIABLE)
        named = None if listed is None else visible_gpus.entries(listed)
        if named != [] and options.health.gpu_check_seconds and not options.layout.is_dry_run and has_nvml():
            takes_all = options.layout.local_size == 1 and "jax" in options.scan.frameworks
            wanted = {
                "named": named,
                "limit": None if takes_all else options.layout.local_size,
                "in_bus_order": script_environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID",
            }
            self._nvml = NvmlClient(wanted, environment, self._process_tree, self._job_log.scheduler_fd)
            self._tasks.start(self._listen(self._nvml))

    async def _listen(self, nvml: NvmlClient) -> None:
        await nvml.listen(self._on_xids)
        if self._nvml:
            self._nvml = None
            self._warn("the GPUs are not watched: the process that calls NVML has ended; see scheduler.log")

    def _stop_nvml(self) -> None:
        if nvml := self._nvml:
            self._nvml = None
            nvml.kill()

    async def _examine(self) -> None:
        async with self._lock:
            self._is_check_queued = False
            if not self._nvml:
                return
            try:
                findings = await asyncio.wait_for(self._nvml.check(), limit := self._options.health.gpu_check_seconds)
            except TimeoutError:
                self._fail_host(None, f"NVML did not answer in {limit:g} s (--gpu_check_timeout)")
                return
            if not findings:
                return
            self._names = findings.names
            for note in findings.notes:
                self._warn(note)
            for position, problem in enumerate(findings.problems):
                if problem and position in self._asking:
                    self._fail_host(position, f"{self._asking[position]}, and {problem}")
                elif problem:
                    self._fail_host(position, f"{self._names[position]} {problem}")
            if not findings.names:
                self._stop_nvml()

    def _on_xids(self, events: list[tuple[int, int]]) -> None:
        if not self._admitted:
            self._early_xids += events
            return
        for position, number in events:
            meaning, action = xids.look_up(number)
            text = f"{self._names[position]} reports Xid {number} ({meaning})"
            if action is XidAction.RESTART_ONCE and self._note_link_error(position):
                self._fail_host(position, f"{text} again")
            elif action is XidAction.LEAVE:
                self._fail_host(position, text)
            elif action is XidAction.REPORT:
                self._warn(text)
            elif action is XidAction.ASK_DRIVER:
                self._warn(text)
                self._ask_again_soon(position, text)
            elif action is not XidAction.NOTHING and position not in self._bursts:
                self._warn(text, once=False)
                self._restart_soon(position, text)
        if not self._is_check_queued:  # one that is under way may have its answer from before these Xids
            self._is_check_queued = True
            self._tasks.start(self._examine())

    def _note_link_error(self, position: int) -> bool:
        """Says whether it repeats a recent one."""
        last = self._link_errors.get(position, -math.inf)
        self._link_errors[position] = time.monotonic()
        return position not in self._bursts and self._link_errors[position] - last < _REPEAT_SECONDS

    def _ask_again_soon(self, position: int, text: str) -> None:
        """The driver may settle on its recovery action only after it has reported the Xid."""

        async def ask() -> None:
            await asyncio.sleep(_BURST_SECONDS)
            await self._examine()
            del self._asking[position]

        if position not in self._asking:
            self._asking[position] = text
            self._tasks.start(ask())

    def _restart_soon(self, position: int, text: str) -> None:
        """A script without the API is left to its own error: the Xid may be another program's."""
        affected = [(rank, rank.child) for rank in self._ranks_on(position) if rank.child and rank.supervised]

        async def restart() -> None:
            await asyncio.sleep(_BURST_SECONDS)
            self._bursts.remove(position)
            for rank, child in affected:
                if rank.child is child and not self._problem:
                    self._report_fault(rank, text, final=False)

        self._bursts.add(position)
        self._tasks.start(restart())

    def _fail_host(self, position: int | None, problem: str) -> None:
        if self._problem:
            return
        self._problem = problem
        self._failed_gpu = position
        self._stop_nvml()
        if not self._admitted:
            return
        is_protected = self._options.uses_api or any(rank.supervised for rank in self._ranks.values())
        if is_protected and not self._options.rendezvous.multi_host:  # no host can take over, so the job saves and ends
            for rank in self._affected_ranks():
                self._report_fault(rank, problem, final=True)
        else:
            self._leaving = True
            self._tasks.start(self._on_failure(problem))

    def _ranks_on(self, position: int) -> list[WatchedRank]:
        ranks = list(self._ranks.values())
        return [ranks[local] for local in visible_gpus.local_ranks_on(position, len(self._names), len(ranks))]

    def _affected_ranks(self) -> list[WatchedRank]:
        """All, unless the failed GPU is known to be that of some."""
        ranks = [] if self._failed_gpu is None else self._ranks_on(self._failed_gpu)
        return ranks or list(self._ranks.values())

    def _report_fault(self, rank: WatchedRank, text: str, final: bool) -> None:
        fault = pb.Fault(kind=FaultKind.DEVICE, step=rank.page.step, message=text, sticky=True, final=final)
        if final:
            fault.hint = _HINT
        self._job_log.tell_rank_log(rank.number, f"device fault in step {fault.step}: {text}")
        self._report(pb.Report(rank=rank.number, fault=fault))

    def _warn(self, text: str, once: bool = True) -> None:
        self._job_log.warn(f"on {socket.gethostname()}, {text}", once)
