"""A job's last save: agents finish their writes, say what they hold, and write the newest state if it is owed."""

from collections.abc import Mapping

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.outbox import Outbox, Poll
from rankguard.supervisor.handlers.state_source import SavedStateQuery

_NEXT_DESTINATION = {pb.CHECKPOINT_FOLDER: pb.LOG_FOLDER, pb.LOG_FOLDER: pb.TEMPORARY_FOLDER}


class FinalSave:
    def __init__(self, saved_query: SavedStateQuery, outbox: Outbox, newest: bool, final: bool) -> None:
        """`newest` asks for the newest state, and `final` only for a checkpoint that was meant to be written."""
        self.written = pb.WrittenCheckpoint()
        self._saved_query = saved_query
        self._outbox = outbox
        self._newest, self._final = newest, final
        self._owed_commit = 0
        self._writing: Poll[pb.Persisted] | None = None
        self._asked = pb.Persist()

    @property
    def failed(self) -> bool:
        return self._owed_commit > self.written.commit_index

    def begin(self, final_snapshot: pb.FinalSnapshot | None = None) -> None:
        """Again if a host is lost."""
        self._writing = None
        self._saved_query.ask(closing=True, final_snapshot=final_snapshot)

    def note(self, agent: str, persisted: pb.Persisted) -> None:
        if self._writing:
            self._writing.note(agent, persisted)
        self._note_written(persisted.written)

    def advance(self, published: Mapping[str, pb.WrittenCheckpoint]) -> bool:
        """Says whether it is over. `published` has the last checkpoint of each agent, lost ones too."""
        if self._writing:
            return self._writing.complete and not self._try_elsewhere()
        if (answers := self._saved_query.answers) is None:
            return False
        for written in (*(a.written for a in answers.values()), *(w for a, w in published.items() if a not in answers)):
            self._note_written(written)
        wanted, plan = max((answer.wanted_commit for answer in answers.values()), default=0), self._saved_query.newest()
        if self._newest or (self._final and wanted > self.written.commit_index):
            self._owed_commit = max(wanted, plan.commit_index)
        whole = self._owed_commit and plan.commit_index > self.written.commit_index
        in_part = any(
            held.commit_index > self.written.commit_index for answer in answers.values() for held in answer.snapshots
        )
        if not (whole or (self._newest and in_part and self._saved_query.lacks_hosts)):
            return True
        self._write(pb.Persist(saved=plan.saved if whole else None))
        return False

    def _try_elsewhere(self) -> bool:
        """Says whether the write has failed, and there was another place to ask for."""
        if (
            self.written.commit_index >= self._asked.saved.snapshot.commit_index
            or self._asked.destination not in _NEXT_DESTINATION
        ):
            return False
        self._write(pb.Persist(saved=self._asked.saved, destination=_NEXT_DESTINATION[self._asked.destination]))
        return True

    def _write(self, persist: pb.Persist) -> None:
        self._asked = persist
        self._writing = Poll(self._outbox.assigned)
        self._outbox.order(persist=persist)

    def _note_written(self, written: pb.WrittenCheckpoint) -> None:
        self.written = max(self.written, written, key=lambda candidate: candidate.commit_index)
