"""Asks the agents which snapshots and checkpoints they have, and finds the newest that is complete."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from rankguard.proto import control_pb2 as pb
from rankguard.state.memory.holdings import NO_SNAPSHOT
from rankguard.supervisor.cluster.hosts import Hosts
from rankguard.supervisor.cluster.outbox import Outbox, Poll
from rankguard.supervisor.policy.repair_plan import RepairPlan

_RankFiles = dict[int, tuple[str, pb.HeldSnapshot]]  # by rank: the agent that serves its file, and what that one holds


class SavedStateQuery:
    """Only answers to the last question count."""

    def __init__(self, hosts: Hosts, outbox: Outbox) -> None:
        self.question = pb.ListSaved()
        self.poll: Poll[pb.SavedList] | None = None
        self._serials = itertools.count(1)
        self._hosts = hosts
        self._outbox = outbox

    @property
    def answers(self) -> Mapping[str, pb.SavedList] | None:
        """By agent, once all have answered."""
        return self.poll.answers if self.poll and self.poll.complete else None

    @property
    def lacks_hosts(self) -> bool:
        return bool(self._hosts.vacant_slots)

    def ask(self, **question: Any) -> None:
        self.question = pb.ListSaved(serial=next(self._serials), **question)
        self.poll = Poll(self._outbox.assigned)
        self._outbox.order(list_saved=self.question)

    def note(self, agent: str, saved_list: pb.SavedList) -> None:
        if self.poll and saved_list.serial == self.question.serial:
            self.poll.note(agent, saved_list)
            if self.answers and saved_list.asks_what_to_keep:
                question = {field.name: value for field, value in self.question.ListFields() if field.name != "serial"}
                self.ask(**question, keep=self._snapshot_to_keep())

    def _snapshot_to_keep(self) -> int:
        """While the hosts make another: the newest that would outlast the loss of a host, or else the newest."""
        holders: dict[int, Counter[int]] = defaultdict(Counter)  # by id and rank file
        rank_files = {}
        for answer in (self.answers or {}).values():
            for held in answer.snapshots:
                holders[held.id].update(held.sizes.keys())
                rank_files[held.id] = held.rank_files
        whole = [id_ for id_, counts in holders.items() if len(counts) == rank_files[id_]]
        return max(whole, key=lambda id_: (min(holders[id_].values()), id_), default=NO_SNAPSHOT)

    def newest(self) -> RepairPlan:
        """The newest snapshot of which every rank file is on some host. A rank's own host serves before its buddy."""
        found: dict[tuple[int, str], _RankFiles] = defaultdict(dict)
        for agent, answer in (self.answers or {}).items():
            for held in answer.snapshots:
                files = found[held.id, held.origin]  # hosts may have read different checkpoints, even of one name
                for rank in held.sizes:
                    if rank not in files or agent == self._hosts.agent_for(rank):
                        files[rank] = agent, held
        for key in sorted(found, reverse=True):
            files = found[key]
            if 0 in files and len(files) == files[0][1].rank_files:
                return self._plan_from(files)
        return RepairPlan()

    def _plan_from(self, files: _RankFiles) -> RepairPlan:
        _, snapshot = files[0]
        saved = pb.SavedSnapshot(snapshot=snapshot, directory=self._hosts.snapshot_server(self._hosts.oldest_agent))
        saved.snapshot.sizes.clear()
        for rank, (agent, held) in files.items():
            saved.rank_files[rank].snapshot_server.CopyFrom(self._hosts.snapshot_server(agent))
            saved.rank_files[rank].size = held.sizes[rank]
        from_buddy = any(agent != self._hosts.agent_for(rank) for rank, (agent, _) in files.items())
        return RepairPlan(snapshot.commit_index, snapshot.step, saved=saved, from_buddy=from_buddy)
