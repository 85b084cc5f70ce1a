"""Keeps the agent in touch with the controller: connects until it answers, and starts one if it is this host's turn."""

import asyncio
import os
import socket
import time
from collections.abc import Callable

import grpc

from rankguard.errors import UsageError
from rankguard.launcher.config.options import Options
from rankguard.launcher.controller.process import ControllerProcess
from rankguard.launcher.controller.report_batcher import ReportBatcher
from rankguard.launcher.controller.stream import ControllerStream, StreamDown
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.system.background import in_background
from rankguard.launcher.system.network import is_loopback, own_address
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import endpoint_of
from rankguard.proto.constants import health_seconds
from rankguard.proto.events import WaitingEvent
from rankguard.proto.security.keys import Keys
from rankguard.proto.security.tls import Mismatch, find_mismatch
from rankguard.proto.security.token import HOW_TO_SHARE, SHORT_TOKEN

_RETRY_SECONDS = 0.2
_CONNECT_SECONDS = 1.0
_SILENT_SECONDS = 10
_FIRST_SILENT_SECONDS = 5
_STAND_BY_SECONDS = 3.0  # before a host starts a controller that another was expected to
_WRONG_SERVER_SECONDS = 3.0  # before what listens there is taken for another program
_NOTICE_SECONDS = 3.0


class ControllerClient:
    def __init__(
        self,
        options: Options,
        token: str,
        keys: Keys,
        job_log: JobLog,
        process: ControllerProcess,
        batcher: ReportBatcher,
    ) -> None:
        self.port = options.rendezvous.controller_port
        self.has_answered = False
        self.hosts = 0  # that have slots
        self.problem = "it was not called yet"
        self._rendezvous = options.rendezvous
        self._node = options.layout.node
        self._host = self._rendezvous.host if self._rendezvous.multi_host else self._rendezvous.address
        self._keys = keys
        self._job_log = job_log
        self._process = process
        self._batcher = batcher
        self._token_is_short = len(token) < SHORT_TOKEN
        self._stream: ControllerStream | None = None
        self._away_since: float | None = time.monotonic()
        self._wrong_server_since: float | None = None
        self._said_waiting = False

    @property
    def endpoint(self) -> str:
        return endpoint_of(self._host, self.port)

    @property
    def away_seconds(self) -> float:
        """0 while the controller answers."""
        return 0.0 if self._away_since is None else time.monotonic() - self._away_since

    @property
    def report_seconds(self) -> float:
        return health_seconds(self.hosts, self._rendezvous.host_seconds)

    @property
    def is_open(self) -> bool:
        return self._stream is not None

    async def must_host_controller(self) -> bool:
        """Whether the other hosts count on this one to start it."""
        if self._rendezvous.external_controller or not (
            address := await in_background(lambda: own_address(self._host))
        ):
            return False
        return self._node == 0 or not is_loopback(address)

    def send(self, message: pb.AgentMessage) -> None:
        """With no stream it is dropped: the next greeting has all that still holds."""
        if self._stream:
            self._stream.send(message)

    def reply_later(self) -> Callable[[pb.AgentMessage], None]:
        """An answer is only for the controller that asked. It overtakes no report."""
        stream = self._stream

        def reply(message: pb.AgentMessage) -> None:
            if stream:
                self._batcher.flush()
                stream.send(message)

        return reply

    async def run(self, greet: Callable[[str], list[pb.AgentMessage]], obey: Callable[[pb.Order], bool]) -> None:
        """`greet` gets our own address on the way there. Returns when `obey` says that no order follows."""
        while True:
            if addresses := await self._reach():
                ours, theirs = addresses
                self._warn_of_short_token(theirs)
                channel = self._rendezvous.tls.channel(
                    endpoint_of(theirs, self.port), self._rendezvous.host, self._keys
                )
                stream = ControllerStream(channel, self._keys.call_key, greet(ours), lambda: self.report_seconds)
                self._use(stream)
                try:
                    await self._serve(stream, obey)
                    return
                except StreamDown as down:
                    self._use(None)
                    stream.close()
                    await self._note_down(down, theirs)
            self._say_waiting()
            await asyncio.sleep(_RETRY_SECONDS)

    async def leave(self, reason: str = "") -> None:
        stream = self._stream
        if stream is None:
            return
        self._batcher.flush()
        self._use(None)
        if reason:
            stream.send(pb.AgentMessage(left=pb.Left(reason=reason)))
            await stream.flush()
        stream.close()

    def _use(self, stream: ControllerStream | None) -> None:
        self._stream = stream
        self._batcher.connect(stream.send if stream else None)

    async def _serve(self, stream: ControllerStream, obey: Callable[[pb.Order], bool]) -> None:
        is_known = self.has_answered or self._process.runs
        order = await stream.receive(_SILENT_SECONDS if is_known else _FIRST_SILENT_SECONDS)
        self.has_answered = True
        self._said_waiting = False
        self._away_since = None
        while obey(order):
            order = await stream.receive(_SILENT_SECONDS)

    async def _reach(self) -> tuple[str, str] | None:
        """Our address and the controller's, if something listens there."""
        if self.port and (addresses := await self._probe()):
            return addresses
        self._wrong_server_since = None
        if self._rendezvous.external_controller or self._process.runs:
            return None
        if not (address := await in_background(lambda: own_address(self._host))):
            return None
        if self._is_our_turn(address) and (port := await self._process.start(address, self.port)):
            self.port = port
            if (problem := self._process.metrics_problem) and not self.has_answered:
                raise UsageError(problem)
            if problem:
                self._job_log.warn(f"{problem}; the job goes on")
            return await self._probe()
        return None

    def _is_our_turn(self, address: str) -> bool:
        """Several agents may have this address, as on loopback."""
        if self._process.has_run or not (self._rendezvous.multi_host and (self._node or self.has_answered)):
            return True
        can_serve = self._rendezvous.tls.key or not self._rendezvous.tls.authority
        stands_by = can_serve if self.has_answered else not is_loopback(address)
        return bool(stands_by) and self.away_seconds > _STAND_BY_SECONDS

    async def _probe(self) -> tuple[str, str] | None:
        def connect() -> tuple[str, str]:
            with socket.create_connection((self._host, self.port), _CONNECT_SECONDS) as probe:
                if probe.getsockname() == probe.getpeername():  # the kernel chose that very port for our end
                    raise ConnectionRefusedError("Connection refused")
                return probe.getsockname()[0], probe.getpeername()[0]

        try:
            return await in_background(connect)
        except (OSError, UnicodeError) as error:
            self.problem = getattr(error, "strerror", None) or str(error)
            return None

    async def _note_down(self, down: StreamDown, address: str) -> None:
        self.problem = str(down)
        mismatch = None
        if down.code is grpc.StatusCode.UNAVAILABLE and self._away_since is not None:
            mismatch = await in_background(lambda: find_mismatch(address, self.port, self._keys))
        if down.code is grpc.StatusCode.UNAUTHENTICATED or mismatch is Mismatch.ANOTHER_TOKEN:
            self.problem = f"it has another token; {HOW_TO_SHARE}"
            if not self.has_answered:
                raise UsageError(f"the controller at {self.endpoint} refused this host: {self.problem}")
            self._job_log.warn(f"the controller at {self.endpoint} refuses this host: {self.problem}", once=True)
        elif self._away_since is None:
            self._away_since = time.monotonic()
            why = f" ({down})" if down.code is grpc.StatusCode.DEADLINE_EXCEEDED else ""
            self._job_log.warn(f"lost touch with the controller at {self.endpoint}{why}; the ranks are left running")
        elif mismatch is Mismatch.OWN_CERTIFICATE and not self._rendezvous.tls.authority:
            self.problem = (
                "it shows a certificate that was not made from a token. If it is a controller with --tls_cert, give "
                f"this host --tls_ca; else choose another --{self._rendezvous.port_option}"
            )
            if not self.has_answered:
                raise UsageError(f"cannot trust what listens on {self.endpoint}: {self.problem}")
        elif not self.has_answered:
            self._note_wrong_server(down)
        if down.code is grpc.StatusCode.DEADLINE_EXCEEDED:
            await self._process.kill()

    def _note_wrong_server(self, down: StreamDown) -> None:
        self._wrong_server_since = self._wrong_server_since or time.monotonic()
        is_silent = down.code is grpc.StatusCode.DEADLINE_EXCEEDED
        if not is_silent and time.monotonic() - self._wrong_server_since <= _WRONG_SERVER_SECONDS:
            return
        authority = self._rendezvous.tls.authority
        if self._process.runs and self._rendezvous.tls.key:
            raise UsageError(
                f"--tls_cert must be for {self._rendezvous.host}, in date, and signed by {authority}. gRPC says: {down}"
            )
        kind = f"with a certificate signed by {authority}" if authority else "of this version"
        raise UsageError(
            f"what listens on {self.endpoint} is no rankguard controller {kind}. If the port is taken, choose "
            f"another --{self._rendezvous.port_option}; else check the version and the --tls options on all hosts. "
            f"gRPC says: {down}"
        )

    def _warn_of_short_token(self, address: str) -> None:
        if self._token_is_short and not is_loopback(address):
            self._job_log.warn(
                f"the token has fewer than {SHORT_TOKEN} characters, and whoever reaches the job can test guesses at "
                "it; make one with `openssl rand -hex 32`",
                once=True,
            )

    def _say_waiting(self) -> None:
        if self.away_seconds > _NOTICE_SECONDS and not (self._said_waiting or self._process.runs):
            self._said_waiting = True
            text = f"waiting for the controller at {self.endpoint}: {self.problem}"
            if self._rendezvous.external_controller:
                text += "; start it with `rankguard controller`"
                if "MS_TFT_IP" in os.environ and not self.has_answered:
                    text += ", or unset MS_TFT_IP and MS_TFT_PORT"
            self._job_log.event(WaitingEvent(message=text), text)
