"""What state really exists on the hosts that have slots. Nothing here looks at the core, or at a report."""

from collections import defaultdict

from rankguard.launcher.controller.placement import ranks_on


def newest_in_ranks(job, slots, without=()):
    """The highest commit index with a sound copy of each part, and every rank's own state. `without` are workers to skip."""
    setup, parts, local_buffers = job.setup, defaultdict(set), []
    for index, slot in enumerate(slots):
        agent, next_slot = job.agents[slot.agent], slots[(index + 1) % len(slots)]
        for rank in ranks_on(slot):
            if slot.vacant:
                local_buffers.append(
                    {} if next_slot.vacant else job.agents[next_slot.agent].vault.mirrors.get(rank, {})
                )
            elif agent.alive and rank in agent.memory:
                memory = agent.memory[rank]
                local_buffers.append(memory.local_buffers)
                for copy in memory.handover if agent.workers.get(rank) in without else agent.copies_of(rank):
                    if not copy.flaw:
                        parts[copy.commit_index].add(setup.part_of(rank))
            else:
                return 0
    whole = (commit_index for commit_index, found in parts.items() if len(found) == 1 + setup.sharded)
    return max(
        (
            commit_index
            for commit_index in whole
            if all(has_own_state(setup, own, commit_index) for own in local_buffers)
        ),
        default=0,
    )


def has_own_state(setup, local_buffers, commit_index):
    return commit_index in local_buffers and (local_buffers[commit_index] or not setup.personal_updates)


def newest_snapshot(job, slots):
    rank_files = defaultdict(set)
    for slot in slots:
        store = job.agents[slot.agent].vault.store
        for snapshot in () if slot.vacant else (*store.own.values(), *store.replicas.values()):
            rank_files[snapshot.id, snapshot.commit_index].update(snapshot.regions)
    return max(
        (commit_index for (_, commit_index), found in rank_files.items() if len(found) == job.setup.world_size),
        default=0,
    )


def newest_checkpoint(job):
    return max(job.disk.published, default=0)
