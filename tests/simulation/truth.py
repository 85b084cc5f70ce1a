"""What state really exists on the hosts that have seats. Nothing here looks at the core, or at a report."""

from collections import defaultdict

from rankguard.launcher.controller.placement import ranks_on


def newest_in_ranks(job, seats, without=()):
    """The highest mark with a sound copy of each part, and every rank's own state. `without` are workers to skip."""
    setup, parts, slots = job.setup, defaultdict(set), []
    for index, seat in enumerate(seats):
        agent, next_seat = job.agents[seat.agent], seats[(index + 1) % len(seats)]
        for rank in ranks_on(seat):
            if seat.vacant:
                slots.append({} if next_seat.vacant else job.agents[next_seat.agent].vault.mirrors.get(rank, {}))
            elif agent.alive and rank in agent.memory:
                memory = agent.memory[rank]
                slots.append(memory.slots)
                for copy in memory.handover if agent.workers.get(rank) in without else agent.copies_of(rank):
                    if not copy.flaw:
                        parts[copy.mark].add(setup.part_of(rank))
            else:
                return 0
    whole = (mark for mark, found in parts.items() if len(found) == 1 + setup.sharded)
    return max((mark for mark in whole if all(has_own_state(setup, own, mark) for own in slots)), default=0)


def has_own_state(setup, slots, mark):
    return mark in slots and (slots[mark] or not setup.personal_updates)


def newest_snapshot(job, seats):
    images = defaultdict(set)
    for seat in seats:
        shelf = job.agents[seat.agent].vault.shelf
        for snapshot in () if seat.vacant else (*shelf.own.values(), *shelf.wards.values()):
            images[snapshot.id, snapshot.mark].update(snapshot.regions)
    return max((mark for (_, mark), found in images.items() if len(found) == job.setup.world_size), default=0)


def newest_checkpoint(job):
    return max(job.disk.published, default=0)
