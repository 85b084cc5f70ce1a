"""A job's last save: agents finish their writes, say what they hold, and write the newest state if it is owed."""

from collections.abc import Mapping

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.outbox import Outbox, Poll
from rankguard.supervisor.handlers.state_source import Recalling

_NEXT_DESTINATION = {pb.CHECKPOINT_FOLDER: pb.LOG_FOLDER, pb.LOG_FOLDER: pb.TEMPORARY_FOLDER}


class Closing:
    def __init__(self, recalling: Recalling, outbox: Outbox, newest: bool, final: bool) -> None:
        """`newest` asks for the newest state, and `final` only for a checkpoint that was meant to be written."""
        self.written = pb.Written()
        self._recalling = recalling
        self._outbox = outbox
        self._newest, self._final = newest, final
        self._owed_mark = 0
        self._writing: Poll[pb.Persisted] | None = None
        self._asked = pb.Persist()

    @property
    def failed(self) -> bool:
        return self._owed_mark > self.written.mark

    def begin(self, salvage: pb.Salvage | None = None) -> None:
        """Again if a host is lost."""
        self._writing = None
        self._recalling.ask(closing=True, salvage=salvage)

    def note(self, agent: str, persisted: pb.Persisted) -> None:
        if self._writing:
            self._writing.note(agent, persisted)
        self._note_written(persisted.written)

    def advance(self, published: Mapping[str, pb.Written]) -> bool:
        """Says whether it is over. `published` has the last checkpoint of each agent, lost ones too."""
        if self._writing:
            return self._writing.complete and not self._try_elsewhere()
        if (answers := self._recalling.answers) is None:
            return False
        for written in (*(a.written for a in answers.values()), *(w for a, w in published.items() if a not in answers)):
            self._note_written(written)
        wanted, plan = max((answer.wanted_mark for answer in answers.values()), default=0), self._recalling.newest()
        if self._newest or (self._final and wanted > self.written.mark):
            self._owed_mark = max(wanted, plan.mark)
        whole = self._owed_mark and plan.mark > self.written.mark
        in_part = any(held.mark > self.written.mark for answer in answers.values() for held in answer.snapshots)
        if not (whole or (self._newest and in_part and self._recalling.lacks_hosts)):
            return True
        self._write(pb.Persist(saved=plan.saved if whole else None))
        return False

    def _try_elsewhere(self) -> bool:
        """Says whether the write has failed, and there was another place to ask for."""
        if self.written.mark >= self._asked.saved.snapshot.mark or self._asked.destination not in _NEXT_DESTINATION:
            return False
        self._write(pb.Persist(saved=self._asked.saved, destination=_NEXT_DESTINATION[self._asked.destination]))
        return True

    def _write(self, persist: pb.Persist) -> None:
        self._asked = persist
        self._writing = Poll(self._outbox.seated)
        self._outbox.order(persist=persist)

    def _note_written(self, written: pb.Written) -> None:
        self.written = max(self.written, written, key=lambda candidate: candidate.mark)
