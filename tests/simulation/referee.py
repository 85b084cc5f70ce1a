"""The invariants. They hold the core's orders, and what comes of them, against the model's ground truth."""

import json
from collections import Counter

from simulation import truth
from simulation.setups import AMPLE_RESTARTS
from simulation.state import NOT_FINITE

from rankguard.launcher.controller.placement import ranks_on

ONE_GENERATION = "there is one live generation"
SOUND_STATE = "no half-written or doubted state is donated or saved"
NO_LOST_STEP = "no committed step is lost while a copy exists"
NO_BYSTANDER = "a bystander is not blamed"
ENDS = "once the faults stop, the job ends"


class Violation(Exception):
    def __init__(self, invariant, how):
        super().__init__(f"broken: {invariant}: {how}")
        self.invariant = invariant


def _require(holds, invariant, how):
    if not holds:
        raise Violation(invariant, how)


class Referee:
    def __init__(self, job):
        self._job, self._setup = job, job.setup
        self._seats, self._launch = [], ""  # of the last roster
        self._newest_group = None  # that all ranks have joined
        self._faults = Counter()  # by rank and kind
        self._written_off = set()  # workers whose host was counted as lost
        self._lost_hosts, self._ever_lost = set(), set()  # agents: since the last Form, and in all
        self._heard_of_bad_state = set()  # agents
        self._bad_generation = None  # whose state an agent has found bad, until a later one trains on sound state
        self._released = False
        self._vacant_since = {}

    def note_new_controller(self):
        self._heard_at, self._blamed = {}, Counter()
        self._generation = None  # that it has formed and not stopped
        self._last_formed, self._told_of = -1, {}  # generations: its own, and by agent
        self._owed = None  # the mark of the last save, and since when
        self._state_is_doubted = self._has_roster = self._is_closing = False

    def note_fault(self, rank, kind):
        self._faults[rank, kind] += 1

    def note_found_bad(self, generation):
        self._bad_generation = generation

    # What the controller hears and says

    def note_message(self, sender, message):
        body = message.WhichOneof("body")
        self._heard_at[sender] = None if body == "left" else self._job.clock.now
        if body == "hello":
            self._told_of[sender] = message.hello.recollection.generation
        elif body == "left" and not self._has_roster:
            self._told_of.pop(sender, None)
        if body == "hello" and not self._has_roster:
            self._state_is_doubted |= sender in self._heard_of_bad_state
        elif body == "report" and message.report.HasField("spoilt"):
            self._state_is_doubted |= message.report.generation == self._generation

    def note_order(self, body, order):
        if body == "roster" and order.roster.seats:
            self._note_roster(order.roster)
        elif body == "notice" and order.notice.event == "fault":
            self._judge_blame(json.loads(order.notice.fields_json))
        elif body == "notice" and order.notice.event == "recovered":
            self._job.seen[f"recovery from {json.loads(order.notice.fields_json)['source']}"] += 1
        elif body == "stop":
            self._generation = None
        elif body == "form":
            self._judge_form(order)
        elif body == "recall" and order.recall.closing and not self._is_closing:
            self._is_closing = True
            self._judge_last_save(order.recall.salvage)
        elif body == "release":
            self._released = True
        elif body == "end":
            self._judge_end(order.end)

    def note_heard(self, agent, notice):
        if notice.event == "fault" and json.loads(notice.fields_json)["kind"] == "result":
            self._heard_of_bad_state.add(agent.name)

    def _note_roster(self, roster):
        if roster.job != self._launch:  # nobody was left to tell of the last
            self._launch, self._newest_group, self._released = roster.job, None, False
        excused = {seat.agent for seat in self._seats if seat.vacant} if self._has_roster else self._ever_lost
        self._seats, self._has_roster, self._owed = list(roster.seats), True, None
        for seat in self._seats:
            if seat.vacant:
                heard_at = self._heard_at.get(seat.agent)
                is_gone = heard_at is None or self._job.clock.now - heard_at > self._setup.host_seconds
                _require(
                    is_gone or seat.agent in excused, NO_BYSTANDER, f"{seat.agent} is in touch, and loses its seat"
                )
                self._ever_lost.add(seat.agent)
                self._written_off.update(self._job.agents[seat.agent].workers.values())
                self._lost_hosts.add(seat.agent)
                self._vacant_since.setdefault(seat.first_rank, self._job.clock.now)
            else:
                self._vacant_since.pop(seat.first_rank, None)

    def _judge_blame(self, fault):
        rank, kind = fault["rank"], fault["kind"]
        if kind == "host":
            is_gone = any(seat.vacant and seat.agent == fault["host"] for seat in self._seats)
            _require(is_gone, NO_BYSTANDER, f"host {fault['host']} is in touch, and is called lost")
        elif kind == "result":
            self._state_is_doubted = True
            _require(rank is None, NO_BYSTANDER, f"rank {rank} is blamed for a bad update of all ranks")
        else:
            self._blamed[rank, kind] += 1
            had = self._faults[rank, kind]
            _require(self._blamed[rank, kind] <= had, NO_BYSTANDER, f"rank {rank} has had {had} {kind} faults")

    def _judge_form(self, order):
        job, form, newest = self._job, order.form, self._newest_group
        self._generation = order.generation
        self._lost_hosts.clear()
        # If all that knew the last number are gone, so is every member of that group.
        highest_known, self._last_formed = max([self._last_formed, *self._told_of.values()]), order.generation
        is_new = not newest or order.generation > min(newest.generation, highest_known)
        _require(is_new, ONE_GENERATION, f"generation {order.generation} is not above the last")
        if newest and order.generation <= newest.generation:
            self._newest_group = None
        for seat in self._seats:
            _require(not seat.vacant, ONE_GENERATION, f"{seat.agent} is counted as lost, and may be in the last group")
            for rank, worker in job.agents[seat.agent].workers.items():
                _require(not worker.group, ONE_GENERATION, f"rank {rank} is still in the last group")
        self._require_mark(form.mark, self._newest_in_ranks(), "the ranks")
        if not form.HasField("saved") and form.mark:
            receivers = {transfer.receiver for transfer in form.transfers}
            self._judge_holders(set(range(self._setup.world_size)) - receivers, form.mark)
            return
        self._require_mark(form.mark, snapshot := truth.newest_snapshot(job, self._seats), "a snapshot")
        if not snapshot:  # docs/hosts.md puts a snapshot in memory first, even if the disk is ahead of it
            self._require_mark(form.mark, truth.newest_checkpoint(job), "a checkpoint")

    def _judge_last_save(self, salvage):
        job = self._job
        job.seen["last save from the ranks"] += salvage.mark > 0
        self._judge_holders(salvage.writers.values(), salvage.mark)
        copies = (copy for rank in salvage.writers.values() for copy in self._copies_of(rank))
        if salvage.mark and sum(copy.mark == salvage.mark and not copy.flaw for copy in copies) == len(salvage.writers):
            self._owed = salvage.mark, job.clock.now
        if not self._released:
            to_hand = max(salvage.mark, truth.newest_snapshot(job, self._seats), truth.newest_checkpoint(job))
            self._require_mark(to_hand, self._newest_in_ranks(), "the ranks")

    def _judge_holders(self, ranks, mark):
        for rank in ranks if self._state_is_doubted else ():
            is_bad = any(copy.mark == mark and copy.flaw for copy in self._copies_of(rank))
            _require(not is_bad, SOUND_STATE, f"rank {rank} is to go on with mark {mark}, which was found bad")

    def _copies_of(self, rank):
        return next(self._job.agents[seat.agent].copies_of(rank) for seat in self._seats if rank in ranks_on(seat))

    def _judge_end(self, end):
        self._job.seen[f"exit code {end.exit_code}"] += 1
        waited = self._job.clock.now - min(self._vacant_since.values(), default=self._job.clock.now)
        lacks_hosts = waited > self._setup.arrival_seconds or not self._has_roster
        has_cause = self._released or lacks_hosts or self._setup.max_restarts < AMPLE_RESTARTS
        _require(not end.exit_code or has_cause, ENDS, "it gives up, with hosts and retries to spare")
        _require(end.exit_code or self._released, ENDS, "it ends with code 0, and is not done")
        if self._owed and self._job.faults.last_at < self._owed[1]:
            self._require_mark(truth.newest_checkpoint(self._job), self._owed[0], "the ranks")

    def _newest_in_ranks(self, without=()):
        """Once some state is found bad, nobody can tell how far back the rest is sound."""
        return truth.newest_in_ranks(self._job, self._seats, without) if self._bad_generation is None else 0

    def _require_mark(self, mark, exists, where):
        _require(mark >= exists, NO_LOST_STEP, f"the core chose mark {mark}, and mark {exists} is whole in {where}")

    # What the hosts do

    def note_joined(self, worker):
        if not self._newest_group or worker.group.generation > self._newest_group.generation:
            self._newest_group = worker.group if worker.agent.lineup.roster.job == self._launch else self._newest_group

    def note_commit(self, worker):
        is_current = worker.group is self._newest_group or worker in self._written_off
        is_current |= worker.agent.lineup.roster.job != self._launch
        _require(is_current, ONE_GENERATION, f"rank {worker.rank} commits in generation {worker.group.generation}")
        if self._bad_generation is not None and worker.group.generation > self._bad_generation and not worker.live.flaw:
            self._bad_generation = None

    def note_settled(self, worker, mark, passed):
        group = worker.group
        if passed >= mark:
            self._job.seen["split gate"] += 1
            _require(group.voted >= mark, SOUND_STATE, f"rank {worker.rank} updates to mark {mark} without all votes")
            return
        for rank, member in group.members.items():
            has_passed = group.passed.get(rank) == mark and member.agent.name not in self._lost_hosts
            _require(not has_passed, NO_LOST_STEP, f"rank {worker.rank} drops mark {mark}, which rank {rank} passed")

    def note_donated(self, worker, mark, copy, donor):
        self.note_restored(worker, mark, copy, f"rank {donor}")
        is_kin = self._setup.part_of(donor) == self._setup.part_of(worker.rank)
        _require(is_kin, SOUND_STATE, f"rank {worker.rank} gets another shard than its own")
        has_own = truth.has_own_state(self._setup, worker.memory.slots, mark)
        _require(has_own, SOUND_STATE, f"rank {worker.rank} lacks its own state of mark {mark}")

    def note_restored(self, worker, mark, copy, source):
        _require(copy and copy.mark == mark, SOUND_STATE, f"{source} has no whole mark {mark} for rank {worker.rank}")
        # State that is not finite is doubted only once the controller has been told.
        _require(copy.flaw in ("", NOT_FINITE), SOUND_STATE, f"rank {worker.rank} gets state that is {copy.flaw}")

    def note_saved(self, agent, snapshot):
        for rank, copy in snapshot.regions.items():
            is_sound = copy.mark == snapshot.mark and not copy.flaw
            _require(is_sound, SOUND_STATE, f"{agent.name} saves {copy} of rank {rank} as mark {snapshot.mark}")

    def note_dismissed(self, workers):
        """The core may not itself destroy the last copy."""
        unfit = [worker for worker in workers if worker.unfit or worker in self._written_off]
        if len(unfit) < len(workers):
            before, after = self._newest_in_ranks(without=unfit), self._newest_in_ranks(without=workers)
            _require(after >= before, NO_LOST_STEP, f"a healthy process with the last copy of mark {before} is ended")
