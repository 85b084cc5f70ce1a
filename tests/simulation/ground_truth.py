"""What state really exists on the hosts that have slots. Nothing here looks at the controller, or at a report."""

from collections import defaultdict

from rankguard.launcher.controller.placement import ranks_on
from rankguard.state.memory.local_buffers import StepPoint


def newest_in_ranks(job, slots, without=()):
    """The highest commit index with a sound copy of each part and every rank's own state, if `without` had died."""
    config = job.config
    parts = defaultdict(set)  # by commit index
    points_by_rank = []
    for index, slot in enumerate(slots):
        agent = job.agents[slot.agent]
        buddy_slot = slots[(index + 1) % len(slots)]
        for rank in ranks_on(slot):
            if slot.vacant:
                mirrors = {} if buddy_slot.vacant else job.agents[buddy_slot.agent].snapshots.mirrors
                points_by_rank.append(mirrors.get(rank, {}))
            elif agent.alive and rank in agent.memory:
                memory = agent.memory[rank]
                points_by_rank.append(memory.local_buffers.points)
                copies = memory.handover if agent.workers.get(rank) in without else agent.copies_of(rank)
                for copy in copies:
                    if not copy.flaw:
                        parts[copy.commit_index].add(copy.part)
            else:
                return 0
    whole = [
        commit_index
        for commit_index, found in parts.items()
        if len(found) == config.parts and all(has_own_state(config, points, commit_index) for points in points_by_rank)
    ]
    return max(whole, default=0)


def has_own_state(config, points, commit_index):
    """State from before the update will do, if a donor's effect can stand in for the rank's own."""
    if commit_index not in points:
        return False
    return points[commit_index] is not StepPoint.BEFORE_UPDATE or not config.effects_differ


def newest_snapshot(job, slots):
    rank_files = defaultdict(set)
    for slot in slots:
        if not slot.vacant:
            store = job.agents[slot.agent].snapshots.store
            for snapshot in (*store.own.values(), *store.replicas.values()):
                rank_files[snapshot.id, snapshot.commit_index].update(snapshot.regions)
    whole = [commit_index for (_, commit_index), found in rank_files.items() if len(found) == job.config.world_size]
    return max(whole, default=0)


def newest_checkpoint(job):
    return max(job.disk.published, default=0)
