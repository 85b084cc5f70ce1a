"""A job's final save: agents finish their writes, say what they hold, and write the newest state if that is needed."""

from collections.abc import Mapping

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.outbox import Outbox, Poll
from rankguard.supervisor.job.saved_state_query import SavedStateQuery

_NEXT_DESTINATION = {pb.CHECKPOINT_FOLDER: pb.LOG_FOLDER, pb.LOG_FOLDER: pb.TEMPORARY_FOLDER}


class FinalSave:
    def __init__(self, saved_query: SavedStateQuery, outbox: Outbox, save_newest: bool, retry_failed: bool) -> None:
        """Without `save_newest`, it writes only if `retry_failed` and a checkpoint that was due is missing."""
        self.written = pb.WrittenCheckpoint()  # the newest that is known
        self._saved_query = saved_query
        self._outbox = outbox
        self._save_newest = save_newest
        self._retry_failed = retry_failed
        self._required_commit = 0
        self._writing: Poll[pb.Persisted] | None = None
        self._last_order = pb.Persist()

    @property
    def failed(self) -> bool:
        return self._required_commit > self.written.commit_index

    def begin(self, from_ranks: pb.FinalSnapshot | None = None) -> None:
        """Call it again if a host is lost."""
        self._writing = None
        self._saved_query.ask(finish_writes=True, final_snapshot=from_ranks)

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
        for answer in answers.values():
            self._note_written(answer.written)
        for agent, written in published.items():
            if agent not in answers:
                self._note_written(written)

        on_disk = self.written.commit_index
        wanted = max((answer.wanted_commit for answer in answers.values()), default=0)
        newest = self._saved_query.newest()
        if self._save_newest or (self._retry_failed and wanted > on_disk):
            self._required_commit = max(wanted, newest.commit_index)
        if self._required_commit and newest.commit_index > on_disk:
            self._write(pb.Persist(saved=newest.saved))
            return False
        has_newer_part = any(held.commit_index > on_disk for answer in answers.values() for held in answer.snapshots)
        if self._save_newest and has_newer_part and self._saved_query.lacks_hosts:
            self._write(pb.Persist())  # hosts behind a partition may add the rest
            return False
        return True

    def _try_elsewhere(self) -> bool:
        """Says whether the write has failed, and there was another place to ask for."""
        last = self._last_order
        if self.written.commit_index >= last.saved.snapshot.commit_index or last.destination not in _NEXT_DESTINATION:
            return False
        self._write(pb.Persist(saved=last.saved, destination=_NEXT_DESTINATION[last.destination]))
        return True

    def _write(self, persist: pb.Persist) -> None:
        self._last_order = persist
        self._writing = Poll(self._outbox.assigned)
        self._outbox.order(persist=persist)

    def _note_written(self, written: pb.WrittenCheckpoint) -> None:
        if written.commit_index > self.written.commit_index:
            self.written = written
