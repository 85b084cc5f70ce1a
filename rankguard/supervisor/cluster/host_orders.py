"""Cuts an order for the whole job into what each host needs of it, so that no host's share grows with the job."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from google.protobuf.message import Message

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.host_views import HostViews
from rankguard.supervisor.cluster.hosts import Hosts, Slot
from rankguard.supervisor.cluster.outbox import Delivery
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.cluster.vote_tree import vote_tree

M = TypeVar("M", bound=Message)


class HostOrders:
    def __init__(self, hosts: Hosts, ranks: Mapping[int, Rank]) -> None:
        self._hosts = hosts
        self._ranks = ranks
        self._views = HostViews(hosts)

    def deliveries(self, order: pb.Order) -> Iterable[Delivery]:
        if order.agents:
            return [Delivery(order.agents, order)]
        if order.ranks:
            return self._about_ranks(order)
        match order.WhichOneof("body"):
            case "membership":
                return self._views.deliveries(order)
            case "form":
                return self._forms(order)
            case "persist" if order.persist.HasField("saved"):
                return self._persists(order)
            case "list_saved" if order.list_saved.HasField("final_snapshot"):
                return self._final_snapshots(order)
        return [Delivery((), order)]

    def _about_ranks(self, order: pb.Order) -> Iterator[Delivery]:
        ranks_on: dict[Slot, list[int]] = defaultdict(list)
        for number in order.ranks:
            ranks_on[self._slot_with(number)].append(number)
        common = _without(order, "ranks")
        for slot, numbers in ranks_on.items():
            if not slot.vacant:
                own = _without(common)
                own.ranks.extend(numbers)
                yield Delivery([slot.host.agent], own)

    def _forms(self, order: pb.Order) -> Iterator[Delivery]:
        form = order.form
        slots = self._hosts.slots
        common = pb.Order(generation=order.generation, form=_without(form, "peers", "transfers", "saved"))
        endpoints = dict(form.peers.endpoints)
        transfers = self._transfers_by_slot(form.transfers)
        saved = self._saved_by_slot(form.saved) if form.HasField("saved") else {}
        for slot, peers in zip(slots, vote_tree([slot.ranks for slot in slots]), strict=True):
            if slot.vacant:
                continue
            partners = (rank for transfer in transfers[slot] for rank in _ranks_in(transfer))
            parent = [peers.parent] if peers.HasField("parent") else []
            for number in {*slot.ranks, *partners, *parent, form.store_rank}:
                peers.endpoints[number].CopyFrom(endpoints[number])
            own = _without(common)
            own.form.MergeFrom(pb.FormGroup(peers=peers, transfers=transfers[slot], saved=saved.get(slot)))
            yield Delivery([slot.host.agent], own)

    def _persists(self, order: pb.Order) -> Iterator[Delivery]:
        common = pb.Order(generation=order.generation, persist=_without(order.persist, "saved"))
        for slot, saved in self._saved_by_slot(order.persist.saved).items():
            own = _without(common)
            own.persist.saved.CopyFrom(saved)
            yield Delivery([slot.host.agent], own)

    def _final_snapshots(self, order: pb.Order) -> Iterator[Delivery]:
        """A host also makes the rank files of a lost host whose buddy it is."""
        plan = order.list_saved.final_snapshot
        common = pb.Order(generation=order.generation, list_saved=_without(order.list_saved, "final_snapshot"))
        common.list_saved.final_snapshot.CopyFrom(_without(plan, "transfers", "writers"))
        transfers = self._transfers_by_slot(plan.transfers)
        for slot in self._hosts.slots:
            if slot.vacant:
                continue
            before = self._hosts.slots[slot.index - 1]
            served = [slot, before] if before.vacant else [slot]
            own = _without(common)
            share = own.list_saved.final_snapshot
            share.transfers.extend({id(t): t for each in served for t in transfers[each]}.values())
            parts = {part for transfer in share.transfers for part in transfer.parts}
            for rank in (self._ranks[number] for each in served for number in each.ranks):
                parts.update(part.name for copy in rank.ready.copies for part in copy.parts)
            share.writers.update({part: plan.writers[part] for part in parts if part in plan.writers})
            if donors := {self._slot_with(transfer.donor) for transfer in share.transfers} - {slot}:
                change = self._views.introduce(sorted(map(Slot.as_message, donors), key=lambda told: told.index))
                yield Delivery([slot.host.agent], pb.Order(generation=order.generation, membership_change=change))
            yield Delivery([slot.host.agent], own)

    def _transfers_by_slot(self, transfers: Iterable[pb.Transfer]) -> dict[Slot, list[pb.Transfer]]:
        by_slot = defaultdict(list)
        for transfer in transfers:
            for slot in set(map(self._slot_with, _ranks_in(transfer))):
                by_slot[slot].append(transfer)
        return by_slot

    def _saved_by_slot(self, saved: pb.SavedSnapshot) -> dict[Slot, pb.SavedSnapshot]:
        """Rank 0's file is for all, since it has what is the same on all ranks."""
        files = dict(saved.rank_files)
        served = defaultdict(list)
        for number, place in files.items():
            served[place.snapshot_server.address, place.snapshot_server.port].append(number)
        common = _without(saved, "rank_files")
        by_slot = {}
        for slot in self._hosts.slots:
            if slot.vacant:
                continue
            server = self._hosts.snapshot_server(slot.host.agent)
            if server == saved.directory:
                by_slot[slot] = saved
                continue
            by_slot[slot] = _without(common)
            for number in files.keys() & {0, *slot.ranks, *served[server.address, server.port]}:
                by_slot[slot].rank_files[number].CopyFrom(files[number])
        return by_slot

    def _slot_with(self, rank: int) -> Slot:
        slot = self._hosts.slot_with(rank)
        assert slot
        return slot


def _ranks_in(transfer: pb.Transfer) -> tuple[int, ...]:
    return transfer.receiver, transfer.donor, *transfer.other_donors


def _without(message: M, *fields: str) -> M:
    """A copy. It takes no time for the fields that it leaves out."""
    return type(message)(**{field.name: value for field, value in message.ListFields() if field.name not in fields})
