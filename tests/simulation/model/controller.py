"""One life of the controller: the product's core, in a model of supervisor/service/server.py."""

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.core import Core

_TICK_SECONDS = 0.5
_CLOSED = pb.AgentMessage(left=pb.Left(reason="has closed its connection"))


class SimController:
    def __init__(self, job):
        self.alive = True
        self._streams = {}  # by agent
        self._job = job
        self._core = Core()
        job.checker.note_new_controller()
        self._tick()

    def crash(self):
        self.alive = False
        for stream in self._streams.values():
            stream.reset()

    def receive(self, stream, message):
        name = stream.agent.name
        if not self.alive:
            stream.down.send(None)
        elif message.HasField("hello"):
            if name in self._streams:
                self.drop(self._streams[name])
            self._streams[name] = stream
            self._handle(message, name)
        elif self._streams.get(name) is stream:
            self._handle(message, name)

    def drop(self, stream):
        name = stream.agent.name
        if self.alive and self._streams.get(name) is stream:
            self._streams.pop(name).down.send(None)
            self._handle(_CLOSED, name)

    def _handle(self, message, sender):
        if self.alive:
            self._job.trace(sender, message)
            self._job.checker.note_message(sender, message)
            self._route(self._core.handle(message, self._job.clock.now, sender))

    def _tick(self):
        if self.alive:
            self._route(self._core.tick(self._job.clock.now))
            self._job.clock.after(_TICK_SECONDS, self._tick)

    def _route(self, orders):
        job = self._job
        for order in orders:
            job.trace("core", order)
            body = order.WhichOneof("body")
            job.checker.note_order(body, order)
            if body == "form":
                order.form.store_port = job.number_of_group(order.form)
            for agents, share in self._core.deliveries(order):
                for name in agents or list(self._streams):
                    if stream := self._streams.get(name):
                        stream.down.send(share)
                        if body == "refusal":
                            self._streams.pop(name).down.send(None)
            if body == "end":
                self.alive = False
                for stream in self._streams.values():
                    stream.down.send(None)
            else:
                job.faults.note_moment(body)
