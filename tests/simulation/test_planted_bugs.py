"""The simulation can fail: each bug is patched into the core alone, and the invariant that it breaks must say so."""

from dataclasses import replace

import pytest
from simulation.job import Job
from simulation.referee import ENDS, NO_BYSTANDER, NO_LOST_STEP, ONE_GENERATION, SOUND_STATE, Violation
from simulation.replay import story_of

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.detect.root_cause import RootCause
from rankguard.supervisor.handlers import state_source
from rankguard.supervisor.handlers.host_replacement import HostReplacement
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.policy.repair_plan import plan_repair

SEEDS = range(500)


def a_stop_keeps_the_generation(patch):
    stop_all = RankProcesses.stop_all

    def buggy(processes, trigger):
        out, generation = processes._job.outbox, processes._job.generation
        stop_all(processes, trigger)
        out.generation = out._orders[-1].generation = generation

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


def the_last_rank_to_halt_settles_the_vote(patch):
    note_halted = JobContext.note_halted

    def buggy(run, rank, passed):
        if rank.number in run.round.unhalted:
            run.round.passed = 0
        note_halted(run, rank, passed)

    patch.setattr(JobContext, "note_halted", buggy)


def the_first_to_complain_is_blamed(patch):
    accuse = RootCause.accuse

    def buggy(root_cause, symptom):
        is_first = not root_cause.first_faults
        return accuse(root_cause, symptom) or is_first

    patch.setattr(RootCause, "accuse", buggy)


def a_new_host_starts_no_ranks(patch):
    patch.setattr(HostReplacement, "note_assigned", lambda *_: None)


BUGS = {
    a_stop_keeps_the_generation: ONE_GENERATION,
    the_next_rank_donates_whatever_it_has: SOUND_STATE,
    bad_state_is_not_rolled_back: SOUND_STATE,
    the_last_rank_to_halt_settles_the_vote: NO_LOST_STEP,
    the_first_to_complain_is_blamed: NO_BYSTANDER,
    a_new_host_starts_no_ranks: ENDS,
}


def first_violation():
    for seed in SEEDS:
        try:
            Job(seed).run()
        except Violation as violation:
            return seed, violation
    pytest.fail("no seed caught the bug")


@pytest.mark.parametrize("plant", BUGS, ids=lambda plant: plant.__name__)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    seed, violation = first_violation()
    print(f"seed {seed}: {violation}")
    assert violation.invariant == BUGS[plant]
    assert str(violation) in story_of(seed)
    monkeypatch.undo()
    Job(seed).run()
