"""One life of the controller: the production core, in a model of supervisor/service/server.py."""

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.core import Core

TICK_SECONDS = 0.5
_CLOSED = pb.AgentMessage(left=pb.Left(reason="has closed its connection"))


class Controller:
    def __init__(self, job):
        self.alive = True
        self.lines = {}  # by agent
        self._job, self._core = job, Core()
        job.referee.note_new_controller()
        self._tick()

    def crash(self):
        self.alive = False
        for line in self.lines.values():
            line.reset()

    def receive(self, line, message):
        name = line.agent.name
        if not self.alive:
            line.down.send(None)
        elif message.HasField("hello"):
            if name in self.lines:
                self.drop(self.lines[name])
            self.lines[name] = line
            self._handle(message, name)
        elif self.lines.get(name) is line:
            self._handle(message, name)

    def drop(self, line):
        if self.alive and self.lines.get(line.agent.name) is line:
            self.lines.pop(line.agent.name).down.send(None)
            self._handle(_CLOSED, line.agent.name)

    def _handle(self, message, sender):
        if self.alive:
            self._job.trace(sender, message)
            self._job.referee.note_message(sender, message)
            self._route(self._core.handle(message, self._job.clock.now, sender))

    def _tick(self):
        if self.alive:
            self._route(self._core.tick(self._job.clock.now))
            self._job.clock.after(TICK_SECONDS, self._tick)

    def _route(self, orders):
        job = self._job
        for order in orders:
            job.trace("core", order)
            body = order.WhichOneof("body")
            job.referee.note_order(body, order)
            for name in order.agents or list(self.lines):
                if line := self.lines.get(name):
                    line.down.send(order)
                    if body == "refusal":
                        self.lines.pop(name).down.send(None)
            if body == "end":
                self.alive = False
                for line in self.lines.values():
                    line.down.send(None)
            else:
                job.faults.note_moment(body)
