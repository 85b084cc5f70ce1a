"""The simulation can fail: each bug is patched into the product alone, and the invariant that it breaks must say so."""

from dataclasses import replace

import pytest
from simulation.invariants import ENDS, NO_BYSTANDER, NO_LOST_STEP, ONE_GENERATION, SOUND_STATE, Violation
from simulation.job import SimJob
from simulation.model.snapshots import SimSnapshots
from simulation.replay import trace_of
from simulation.snapshot_invariants import OUTLASTS_A_HOST, TWO_SNAPSHOTS

from rankguard.launcher.snapshots.store import SnapshotStore
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.detect.root_cause import RootCause
from rankguard.supervisor.handlers import state_source
from rankguard.supervisor.handlers.host_replacement import HostReplacement
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.policy.repair_plan import plan_repair
from rankguard.worker import phases
from rankguard.worker.monitor.stop_protocol import StopProtocol
from rankguard.worker.recovery.kept_copies import KeptCopies
from rankguard.worker.step.commit_state import CommitState

SEEDS = range(500)


# In the controller


def a_stop_keeps_the_generation(patch):
    stop_all = RankProcesses.stop_all

    def buggy(processes, trigger):
        outbox = processes._job.outbox
        generation = processes._job.generation
        stop_all(processes, trigger)
        outbox.generation = generation
        outbox._orders[-1].generation = generation

    patch.setattr(RankProcesses, "stop_all", buggy)


def the_next_rank_donates_whatever_it_has(patch):
    def buggy(ready, *settings):
        plan = plan_repair(ready, *settings)
        receivers = [transfer.receiver for transfer in plan.transfers]
        return replace(
            plan, transfers=[pb.Transfer(donor=(rank + 1) % len(ready), receiver=rank) for rank in receivers]
        )

    patch.setattr(state_source, "plan_repair", buggy)


def bad_state_is_not_rolled_back(patch):
    patch.setattr(state_source.StateSource, "note_bad_state", lambda _: None)


def the_last_rank_to_halt_resolves_the_vote(patch):
    note_halted = JobContext.note_halted

    def buggy(job, rank, passed):
        if rank.number in job.round.unhalted:
            job.round.passed = 0
        note_halted(job, rank, passed)

    patch.setattr(JobContext, "note_halted", buggy)


def the_first_to_complain_is_blamed(patch):
    accuse = RootCause.accuse

    def buggy(root_cause, symptom):
        is_first = not root_cause.first_faults
        return accuse(root_cause, symptom) or is_first

    patch.setattr(RootCause, "accuse", buggy)


def a_new_host_starts_no_ranks(patch):
    patch.setattr(HostReplacement, "note_assigned", lambda *_: None)


# In the worker


def a_voter_in_doubt_always_updates(patch):
    resolve = StopProtocol.resolve

    def buggy(stop, commit_index, now):
        stop.resolution = pb.ResolveVote(passed=commit_index)
        return resolve(stop, commit_index, now)

    patch.setattr(StopProtocol, "resolve", buggy)


def a_passed_vote_is_not_reported(patch):
    note_stop = StopProtocol.note_stop

    def buggy(stop, order, now):
        note_stop(stop, order, now)
        return pb.Halted(passed=0)

    patch.setattr(StopProtocol, "note_stop", buggy)


def half_written_state_counts_as_whole(patch):
    patch.setitem(phases.RULES, phases.Phase.UPDATE, phases.RULES[phases.Phase.UPDATE]._replace(state_is_whole=True))


def a_tail_that_changes_state_need_not_end(patch):
    commit = CommitState.commit
    patch.setattr(CommitState, "commit", lambda commits, tail_counts: commit(commits, False))


def state_on_a_failed_device_is_kept(patch):
    keep_after_stop = KeptCopies.keep_after_stop
    patch.setattr(KeptCopies, "keep_after_stop", lambda kept, commits, fault: keep_after_stop(kept, commits, None))


def the_undo_copy_hides_the_newer_one(patch):
    whole_copies = CommitState.whole_copies
    patch.setattr(CommitState, "whole_copies", lambda commits: whole_copies(commits)[-1:])


# In the agent


def a_buddy_keeps_all_replicas(patch):
    patch.setattr(SnapshotStore, "make_room_for_replica", lambda *_: None)


def a_snapshot_that_is_being_written_counts_as_dropped(patch):
    patch.setattr(SimSnapshots, "_unwritten", lambda _: set())


def a_buddy_keeps_only_what_is_coming(patch):
    make_room = SnapshotStore.make_room_for_replica
    patch.setattr(
        SnapshotStore, "make_room_for_replica", lambda store, keep, coming=None: make_room(store, coming or keep)
    )


BUGS = {
    a_stop_keeps_the_generation: ONE_GENERATION,
    the_next_rank_donates_whatever_it_has: SOUND_STATE,
    bad_state_is_not_rolled_back: SOUND_STATE,
    the_last_rank_to_halt_resolves_the_vote: NO_LOST_STEP,
    the_first_to_complain_is_blamed: NO_BYSTANDER,
    a_new_host_starts_no_ranks: ENDS,
    a_voter_in_doubt_always_updates: SOUND_STATE,
    a_passed_vote_is_not_reported: NO_LOST_STEP,
    half_written_state_counts_as_whole: SOUND_STATE,
    a_tail_that_changes_state_need_not_end: SOUND_STATE,
    state_on_a_failed_device_is_kept: SOUND_STATE,
    the_undo_copy_hides_the_newer_one: NO_LOST_STEP,
    a_buddy_keeps_all_replicas: TWO_SNAPSHOTS,
    a_snapshot_that_is_being_written_counts_as_dropped: TWO_SNAPSHOTS,
    a_buddy_keeps_only_what_is_coming: OUTLASTS_A_HOST,
}


def first_violation():
    for seed in SEEDS:
        try:
            SimJob(seed).run()
        except Violation as violation:
            return seed, violation
    pytest.fail("no seed caught the bug")


@pytest.mark.parametrize("plant", BUGS, ids=lambda plant: plant.__name__)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    seed, violation = first_violation()
    print(f"seed {seed}: {violation}")
    assert violation.invariant == BUGS[plant]
    assert str(violation) in trace_of(seed)
    monkeypatch.undo()
    SimJob(seed).run()
