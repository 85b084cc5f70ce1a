"""A rank's way into each generation: its report to the controller, its connections to peers, and its state."""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from rankguard.proto import control_pb2 as pb
from rankguard.proto.worker_context import WorkerContext
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.copies import StateCopy, ready_report
from rankguard.state.memory.files import ArenaLink
from rankguard.state.memory.handover import Handover
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.worker.callbacks import CallbackRunner
from rankguard.worker.comm.agent_link import AgentLink
from rankguard.worker.comm.peers import Peers, listen_on
from rankguard.worker.frameworks.interface import DeviceLink, GroupRendezvous
from rankguard.worker.monitor.supervised import SupervisedMonitor
from rankguard.worker.phases import Trigger
from rankguard.worker.recovery import state_transfer
from rankguard.worker.recovery.kept_copies import KeptCopies
from rankguard.worker.recovery.state_transfer import ResumeState


class Generations:
    """A process has one. Its attributes are those of the newest generation."""

    peers: Peers
    order: pb.Order
    rendezvous: GroupRendezvous

    def __init__(
        self,
        context: WorkerContext,
        link: AgentLink,
        monitor: SupervisedMonitor,
        callbacks: CallbackRunner,
        local_buffers: LocalBuffers,
        device_link: Callable[[], DeviceLink | None],
    ) -> None:
        self.arena = Arena(ArenaLink(context.arena_fd).locate)
        self.state: ResumeState | None = None  # until the script's objects hold it; None at a start from scratch
        self._handover = Handover(context.handover_fd)
        self.kept: KeptCopies[StateCopy] = KeptCopies(self._handover.get())
        self._assignment = context.assignment
        self._link = link
        self._monitor = monitor
        self._callbacks = callbacks
        self._local_buffers = local_buffers
        self._device_link = device_link

    def join_next(self, is_pristine: bool, loops_begun: int) -> None:
        """Reports what this rank holds, waits for the order to form a group, and gets its state."""
        if self.state:  # the last repair has failed, as it does if a donor finds a recalled hash wrong
            for copy in self.kept.copies:
                copy.hash_recalled()
        self.state = None
        store_listener = self._report_ready(is_pristine, loops_begun)
        self.order = self._await_form()
        self.rendezvous = self._rendezvous(self.order.form, store_listener)
        self._note_form(self.order)
        self.peers.connect(self.order.generation, self.order.form.peers)
        self.state = self._fetch_state(self.order.form)

    def note_resumed(self) -> None:
        self.state = None
        self.kept.clear()
        self._handover.clear()

    def detach_copies(self) -> None:
        """They must not view the script's objects any longer."""
        for copy in self.kept.copies:
            copy.detach()
        if self.state and not self._monitor.stop.stopping:  # it may not be whole yet, and is not kept until then
            self.state.copy.detach()

    def hand_over(self, copies: Sequence[StateCopy], note_progress: Callable[[], None]) -> None:
        """This process is to be replaced, and its successor gets these copies."""
        self._handover.put(copies, note_progress)

    def _report_ready(self, is_pristine: bool, loops_begun: int) -> socket.socket:
        """Returns a listener for the new group's store."""
        store_listener = listen_on(self._assignment.address)
        self.peers = Peers(self._monitor.rank, self._assignment.address, self._assignment.peer_secret)
        ready = ready_report(self.kept.copies, self._local_buffers)
        ready.store_port = store_listener.getsockname()[1]
        ready.peer_port = self.peers.port
        ready.pristine = is_pristine
        ready.loops_begun = loops_begun
        self._link.send(ready=ready)
        return store_listener

    def _await_form(self) -> pb.Order:
        while True:
            order = self._monitor.next_order()
            if order.HasField("form"):
                return order
            if order.HasField("hand_over"):
                self._hand_over_for_final_save(order.hand_over)

    def _note_form(self, order: pb.Order) -> None:
        monitor = self._monitor
        form = order.form
        self.kept.note_form(form)
        if form.commit_index == 0:
            self._local_buffers.forget_commits()
        monitor.generation = order.generation
        monitor.skipped_steps = set(form.skipped_steps)
        monitor.page.commit_index = form.commit_index
        monitor.page.before_update = False
        monitor.page.warm_steps = -1
        self._callbacks.set_incident(form.incident if form.HasField("incident") else None, order.generation)
        monitor.phases.fire(Trigger.FORM_GROUP)

    def _hand_over_for_final_save(self, request: pb.HandOver) -> None:
        """The job is ending, and the agent saves this copy."""
        copy = self.kept.at(request.commit_index)
        with contextlib.suppress(MemoryError):  # the agent then goes on as for a rank with no copy
            self._handover.put([copy.only(request.parts)] if copy else [])
        if copy and request.user_folder and request.commit_index == self.kept.live_index:
            try:
                self._callbacks.call_for_action("on_save", "save", copy.step, Path(os.fsdecode(request.user_folder)))
            except Exception as error:
                self._monitor.advise(f"on_save failed, so the last checkpoint may lack its files: {error!r}")
        self._link.send(handed_over=pb.HandedOver())

    def _rendezvous(self, form: pb.FormGroup, store_listener: socket.socket) -> GroupRendezvous:
        hosts_store = form.store_rank == self._monitor.rank
        if not hosts_store:
            store_listener.close()
        return GroupRendezvous(
            address=form.peers.endpoints[form.store_rank].address,
            port=form.store_port,
            listener=store_listener if hosts_store else None,
            own_address=self._assignment.address,
            log_folder=os.fsdecode(self._assignment.log_folder),
            exchange=self.peers.exchange,
            ask_agent=self._monitor.ask_agent,
            advise=self._monitor.advise,
        )

    def _fetch_state(self, form: pb.FormGroup) -> ResumeState | None:
        if form.HasField("saved"):
            has_on_load = self._callbacks.is_overridden("on_load")
            return state_transfer.from_saved(
                form, self._monitor, self.arena, self._local_buffers, self.peers, has_on_load
            )
        if form.commit_index == 0:
            return None
        return state_transfer.from_ranks(
            form, self._monitor.rank, self.kept, self._local_buffers, self.peers, self._device_link()
        )
