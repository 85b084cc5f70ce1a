"""Answers the orders that an agent handles by itself, so that a scenario need not spell the answers out."""

from collections import defaultdict

from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.proto import control_pb2 as pb


class FakeAgents:
    def __init__(self, player):
        self.recorders = {}  # by agent
        self.of_rank = {}
        self.snapshots = defaultdict(list)  # by agent
        self.cut_off = set()  # these hear and say nothing
        self.orders_left = {}  # by agent, how many more reach it
        self.disk = "fine"  # or full, damaged, slow (no write ends) or read-only (the log folder still works)
        self._player = player

    def add(self, agent):
        self.recorders[agent] = FailoverRecorder()

    def with_ranks(self):
        return list(dict.fromkeys(self.of_rank[rank] for rank in sorted(self.of_rank)))

    def ranks_of(self, agent):
        return [rank for rank, owner in self.of_rank.items() if owner == agent]

    def snapshot_of(self, ranks):
        """Of the current step, with the files of these ranks."""
        player = self._player
        return pb.HeldSnapshot(
            id=player.commit_index,
            commit_index=player.commit_index,
            step=player.step,
            rank_files=len(player.ranks),
            sizes=dict.fromkeys(ranks, 1),
        )

    def replies_to(self, orders):
        """Each is an agent and the body of its message."""
        replies = []
        for order in orders:
            shares = defaultdict(list)
            for agents, share in self._player.core.deliveries(order):
                for agent in agents or self.recorders:
                    shares[agent].append(share)
            for agent in order.agents or self.recorders:
                if self._hears_next_order(agent):
                    replies += [(agent, body) for share in shares[agent] for body in self._obey(agent, share)]
        return replies

    def _hears_next_order(self, agent):
        if agent in self.cut_off or self.orders_left.get(agent) == 0:
            return False
        if agent in self.orders_left:
            self.orders_left[agent] -= 1
        return True

    def _obey(self, agent, order):
        recorder = self.recorders[agent]
        commit_index = self._player.commit_index
        idle = [rank for rank in self.ranks_of(agent) if not recorder.is_working(rank)]
        recorder.note_order(order)
        match order.WhichOneof("body"):
            case "membership" if not self.ranks_of(agent):
                self._take_slot(agent, order.membership)
            case "stop" if len(self.recorders) > 1:
                for rank in idle:
                    yield from ({"report": report} for report in recorder.answer_to_stop(rank, commit_index))
            case "list_saved":
                yield {"saved_list": self._saved_list(agent, order.list_saved)}
            case "persist" if self.disk != "slow":
                yield {"persisted": pb.Persisted(written=self._write(order.persist))}
            case "report_from_memory":
                halted = pb.Halted(passed=commit_index)
                ready = pb.Ready(own_commits=[commit_index], report_from_memory=True)
                for rank in order.ranks:
                    yield {"report": pb.Report(rank=rank, generation=order.generation, halted=halted)}
                    yield {"report": pb.Report(rank=rank, generation=order.generation, ready=ready)}

    def _take_slot(self, agent, membership):
        for slot in membership.slots:
            if slot.agent == agent:
                ranks = range(slot.first_rank, slot.first_rank + slot.size)
                self.recorders[agent].note_assigned(ranks)
                self.of_rank |= dict.fromkeys(ranks, agent)

    def _saved_list(self, agent, question):
        commit_index = question.final_snapshot.commit_index
        if not commit_index and question.finish_writes and len(self.recorders) == 1:
            commit_index = max(self._player.commit_index, 1)  # an only host always has some snapshot at the end
        snapshots = self.snapshots[agent]
        if commit_index:
            newest = self.snapshot_of(self._player.ranks)
            newest.id = 10**6
            newest.commit_index = commit_index
            snapshots = [newest]
        return pb.SavedList(
            serial=question.serial,
            snapshots=snapshots,
            wanted_commit=1 if self.disk in ("full", "read-only") else 0,
            error="it is damaged" if self.disk == "damaged" and question.from_disk else "",
        )

    def _write(self, persist):
        """None if it fails."""
        destination = persist.destination
        if not (self.disk == "fine" or (self.disk == "read-only" and destination == pb.LOG_FOLDER)):
            return None
        held = persist.saved.snapshot
        path = "logs/ckpt" if destination else ""
        return pb.WrittenCheckpoint(commit_index=held.commit_index, step=held.step, path=path, destination=destination)
