"""Makes blank worker processes, which wait for their rank: forked from the template, or fresh."""

import asyncio
import os
import socket
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass

from rankguard.errors import UsageError
from rankguard.launcher.journal import Journal
from rankguard.launcher.options import Options
from rankguard.launcher.processes import Child, Family
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import FrameBuffer, send_frame
from rankguard.proto.token import TOKEN_VARIABLE

_RESTOCK_SECONDS = 0.5  # a fork would take a core from the recovery that has just used the spare
_SOCKET_FD = 3


@dataclass(frozen=True)
class Blank:
    child: Child
    link: socket.socket


class Spawner:
    def __init__(
        self,
        options: Options,
        family: Family,
        journal: Journal,
        background: Callable[[Coroutine[None, None, None]], object],
    ) -> None:
        self._options = options
        self._family = family
        self._journal = journal
        self._background = background
        self._environment = _shared_environment(options)
        self._turn = asyncio.Lock()
        self._spare: Blank | None = None
        self._learnt: set[str] = set()
        self._template: socket.socket | None = None
        if options.preload is not None:
            self._template = self._start("rankguard.launcher.template", " ".join(options.preload)).link
            self._template.setblocking(False)

    async def take(self) -> Blank:
        spare, self._spare = self._spare, None
        blank = spare if spare and not spare.child.exit.done() else await self._make()
        self._background(self._restock())
        return blank

    async def learn(self, modules: Iterable[str]) -> None:
        """Has the template import what a worker did, so that a replacement need not."""
        if new := [name for name in modules if name not in self._learnt]:
            self._learnt.update(new)
            async with self._turn:
                await self._ask(pb.TemplateRequest(learn=pb.Modules(names=new)))
            self._stock(await self._make())

    async def _restock(self) -> None:
        await asyncio.sleep(_RESTOCK_SECONDS)
        if self._spare is None and not self._turn.locked():
            self._stock(await self._make())

    def _stock(self, blank: Blank) -> None:
        if self._spare:
            self._spare.link.close()  # it exits
        self._spare = blank

    async def _make(self) -> Blank:
        async with self._turn:
            ours, theirs = socket.socketpair()
            with theirs:
                self._family.expecting = True
                reply = await self._ask(pb.TemplateRequest(fork=pb.Fork()), theirs.fileno())
                self._family.expecting = False
            if reply and reply.pid:
                return Blank(self._family.adopt(reply.pid), ours)
            ours.close()
            if reply:
                raise UsageError(reply.error)
            return self._start("rankguard.launcher.bootstrap")

    async def _ask(self, request: pb.TemplateRequest, *fds: int) -> pb.TemplateReply | None:
        """None if there is no template."""
        if self._template is None:
            return None
        frames = FrameBuffer(pb.TemplateReply)
        try:
            send_frame(self._template, request, fds)
            while data := await asyncio.get_running_loop().sock_recv(self._template, 4096):
                for reply in frames.feed(data):
                    return reply
        except OSError:
            pass
        self._template.close()
        self._template = None
        self._journal.warn("the warm template is gone; new workers start as fresh interpreters, which is slower")
        return None

    def _start(self, module: str, *args: str) -> Blank:
        ours, theirs = socket.socketpair()
        log = self._journal.scheduler_fd
        with theirs:
            command = [module, *args, str(_SOCKET_FD), self._options.script, *self._options.script_args]
            fds = {1: log, 2: log, _SOCKET_FD: theirs.fileno()}
            return Blank(self._family.start_python(command, self._environment, fds), ours)


def _shared_environment(options: Options) -> dict[str, str]:
    """What is the same for all ranks. Libraries read some of it on import, so the template has it too."""
    size = str(options.world_size)
    defaults = {"GLOO_SOCKET_IFNAME": "lo"}
    if options.world_size > 1:
        defaults["OMP_NUM_THREADS"] = "1"  # as torchrun does; the thread count changes the bits of sums
    ours = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "RANK_SIZE": size,
        "GROUP_RANK": "0",
        "MASTER_ADDR": options.address,
    }
    return {name: value for name, value in {**defaults, **os.environ, **ours}.items() if name != TOKEN_VARIABLE}
