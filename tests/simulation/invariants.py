"""The invariants. They hold the controller's orders and the workers' decisions against the ground truth."""

import json
from collections import Counter

from simulation import ground_truth
from simulation.config import AMPLE_RESTARTS
from simulation.model.state import NOT_FINITE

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


def _is_bad_state(fault):
    """A bad update of all ranks, as opposed to one rank's bad loss."""
    return fault["kind"] == "result" and fault["rank"] is None


class InvariantChecker:
    def __init__(self, job):
        self._job = job
        self._config = job.config
        self._slots = []  # of the last membership
        self._job_id = ""
        self._newest_group = None  # that all ranks have joined
        self._faults = Counter()  # by rank and kind
        self._on_lost_hosts = set()  # workers whose host was counted as lost
        self._lost_hosts = set()  # agents, since the last FormGroup
        self._ever_lost = set()
        self._heard_of_bad_state = set()  # agents
        self._bad_generation = None  # whose state an agent has found bad, until a later one trains on sound state
        self._released = False
        self._vacant_since = {}

    def note_new_controller(self):
        self._heard_at = {}
        self._blamed = Counter()
        self._generation = None  # that it has formed and not stopped
        self._last_formed = -1
        self._told_of = {}  # the generation that each agent knows
        self._final_save = None  # the commit index of the last save, and since when
        self._state_is_doubted = False
        self._has_membership = False
        self._is_closing = False

    def note_fault(self, rank, kind):
        self._faults[rank, kind] += 1

    def note_found_bad(self, generation):
        self._bad_generation = generation

    # What the controller hears and says

    def note_message(self, sender, message):
        body = message.WhichOneof("body")
        self._heard_at[sender] = None if body == "left" else self._job.clock.now
        if body == "hello":
            self._told_of[sender] = message.hello.failover_record.generation
        elif body == "left" and not self._has_membership:
            self._told_of.pop(sender, None)
        if body == "hello" and not self._has_membership:
            self._state_is_doubted |= sender in self._heard_of_bad_state
        for report in (message.report, *message.reports.reports):
            self._state_is_doubted |= report.HasField("bad_state") and report.generation == self._generation

    def note_order(self, body, order):
        if body == "membership" and order.membership.slots:
            self._note_membership(order.membership)
        elif body == "notice" and order.notice.event == "fault":
            self._check_blame(json.loads(order.notice.fields_json))
        elif body == "notice" and order.notice.event == "recovered":
            self._job.seen[f"recovery from {json.loads(order.notice.fields_json)['source']}"] += 1
        elif body == "stop":
            self._generation = None
        elif body == "form":
            self._check_form(order)
        elif body == "list_saved" and order.list_saved.finish_writes and not self._is_closing:
            self._is_closing = True
            self._check_last_save(order.list_saved.final_snapshot)
        elif body == "release":
            self._released = True
        elif body == "end":
            self._check_end(order.end)

    def note_heard(self, agent, notice):
        if notice.event == "fault" and _is_bad_state(json.loads(notice.fields_json)):
            self._heard_of_bad_state.add(agent.name)

    def _note_membership(self, membership):
        if membership.job != self._job_id:  # nobody was left to tell of the last
            self._job_id = membership.job
            self._newest_group = None
            self._released = False
        excused = {slot.agent for slot in self._slots if slot.vacant} if self._has_membership else self._ever_lost
        self._slots = list(membership.slots)
        self._has_membership = True
        self._final_save = None
        for slot in self._slots:
            if slot.vacant:
                heard_at = self._heard_at.get(slot.agent)
                is_gone = heard_at is None or self._job.clock.now - heard_at > self._config.host_seconds
                _require(
                    is_gone or slot.agent in excused, NO_BYSTANDER, f"{slot.agent} is in touch, and loses its slot"
                )
                self._ever_lost.add(slot.agent)
                self._on_lost_hosts.update(self._job.agents[slot.agent].workers.values())
                self._lost_hosts.add(slot.agent)
                self._vacant_since.setdefault(slot.first_rank, self._job.clock.now)
            else:
                self._vacant_since.pop(slot.first_rank, None)

    def _check_blame(self, fault):
        rank = fault["rank"]
        kind = fault["kind"]
        if kind == "host":
            is_gone = any(slot.vacant and slot.agent == fault["host"] for slot in self._slots)
            _require(is_gone, NO_BYSTANDER, f"host {fault['host']} is in touch, and is called lost")
        elif _is_bad_state(fault):
            self._state_is_doubted = True
        else:
            self._blamed[rank, kind] += 1
            had = self._faults[rank, kind]
            _require(self._blamed[rank, kind] <= had, NO_BYSTANDER, f"rank {rank} has had {had} {kind} faults")

    def _check_form(self, order):
        job = self._job
        form = order.form
        newest = self._newest_group
        self._generation = order.generation
        self._lost_hosts.clear()
        # If all that knew the last number are gone, so is every member of that group.
        highest_known = max([self._last_formed, *self._told_of.values()])
        self._last_formed = order.generation
        is_new = not newest or order.generation > min(newest.generation, highest_known)
        _require(is_new, ONE_GENERATION, f"generation {order.generation} is not above the last")
        if newest and order.generation <= newest.generation:
            self._newest_group = None
        for slot in self._slots:
            _require(not slot.vacant, ONE_GENERATION, f"{slot.agent} is counted as lost, and may be in the last group")
            for rank, worker in job.agents[slot.agent].workers.items():
                _require(not worker.group, ONE_GENERATION, f"rank {rank} is still in the last group")
        self._require_commit(form.commit_index, self._newest_in_ranks(), "the ranks")
        if not form.HasField("saved") and form.commit_index:
            receivers = {transfer.receiver for transfer in form.transfers}
            self._check_holders(set(range(self._config.world_size)) - receivers, form.commit_index)
            return
        snapshot = ground_truth.newest_snapshot(job, self._slots)
        self._require_commit(form.commit_index, snapshot, "a snapshot")
        if not snapshot:  # docs/hosts.md puts a snapshot in memory first, even if the disk is ahead of it
            self._require_commit(form.commit_index, ground_truth.newest_checkpoint(job), "a checkpoint")

    def _check_last_save(self, final_snapshot):
        job = self._job
        commit_index = final_snapshot.commit_index
        writers = final_snapshot.writers.values()
        self._check_holders(writers, commit_index)
        if commit_index:
            job.seen["last save from the ranks"] += 1
            copies = [copy for rank in writers for copy in self._copies_of(rank) if not copy.flaw]
            if [copy.commit_index for copy in copies].count(commit_index) == len(writers):
                self._final_save = (commit_index, job.clock.now)
        if not self._released:
            newest_saved = max(
                commit_index, ground_truth.newest_snapshot(job, self._slots), ground_truth.newest_checkpoint(job)
            )
            self._require_commit(newest_saved, self._newest_in_ranks(), "the ranks")

    def _check_holders(self, ranks, commit_index):
        for rank in ranks if self._state_is_doubted else ():
            is_bad = any(copy.commit_index == commit_index and copy.flaw for copy in self._copies_of(rank))
            _require(not is_bad, SOUND_STATE, f"rank {rank} is to keep commit {commit_index}, which was found bad")

    def _copies_of(self, rank):
        return next(self._job.agents[slot.agent].copies_of(rank) for slot in self._slots if rank in ranks_on(slot))

    def _check_end(self, end):
        self._job.seen[f"exit code {end.exit_code}"] += 1
        waited = self._job.clock.now - min(self._vacant_since.values(), default=self._job.clock.now)
        lacks_hosts = waited > self._config.arrival_seconds or not self._has_membership
        has_cause = self._released or lacks_hosts or self._config.max_restarts < AMPLE_RESTARTS
        _require(not end.exit_code or has_cause, ENDS, "it gives up, with hosts and retries to spare")
        _require(end.exit_code or self._released, ENDS, "it ends with code 0, and is not done")
        if self._final_save and self._job.faults.last_at < self._final_save[1]:
            self._require_commit(ground_truth.newest_checkpoint(self._job), self._final_save[0], "the ranks")

    def _newest_in_ranks(self, without=()):
        """Once some state is found bad, nobody can tell how far back the rest is sound."""
        return ground_truth.newest_in_ranks(self._job, self._slots, without) if self._bad_generation is None else 0

    def _require_commit(self, commit_index, exists, where):
        _require(
            commit_index >= exists,
            NO_LOST_STEP,
            f"the controller chose commit {commit_index}, and commit {exists} is whole in {where}",
        )

    # What the hosts do

    def note_joined(self, worker):
        is_newer = not self._newest_group or worker.group.generation > self._newest_group.generation
        if is_newer and worker.agent.placement.membership.job == self._job_id:
            self._newest_group = worker.group

    def note_commit(self, worker):
        is_current = worker.group is self._newest_group or worker in self._on_lost_hosts
        is_current |= worker.agent.placement.membership.job != self._job_id
        _require(is_current, ONE_GENERATION, f"rank {worker.rank} commits in generation {worker.group.generation}")
        has_bad_loss = worker.memory.commit_index == worker.group.bad_loss_commit
        _require(not has_bad_loss, SOUND_STATE, f"rank {worker.rank} commits a step in which a loss is not finite")
        if self._bad_generation is not None and worker.group.generation > self._bad_generation and not worker.live.flaw:
            self._bad_generation = None

    def note_resolved(self, worker, commit_index, passes):
        """A rank that was in doubt about its vote has decided whether to run the update."""
        group = worker.group
        if passes:
            self._job.seen["split vote"] += 1
            _require(
                group.voted >= commit_index,
                SOUND_STATE,
                f"rank {worker.rank} updates to commit {commit_index} without all votes",
            )
            return
        for rank, member in group.members.items():
            has_passed = group.passed.get(rank) == commit_index and member.agent.name not in self._lost_hosts
            _require(
                not has_passed,
                NO_LOST_STEP,
                f"rank {worker.rank} drops commit {commit_index}, which rank {rank} passed",
            )

    def note_cleaned(self, worker):
        """What it keeps now, it offers to the controller as whole."""
        for copy in worker.kept.copies:
            _require(copy.flaw in ("", NOT_FINITE), SOUND_STATE, f"rank {worker.rank} keeps state that is {copy.flaw}")
        live = worker.live
        if live and live.commit_index and not live.flaw:
            is_kept = worker.kept.at(live.commit_index)
            _require(is_kept, NO_LOST_STEP, f"rank {worker.rank} drops its whole state of commit {live.commit_index}")

    def note_donated(self, worker, commit_index, copy, donor):
        self.note_restored(worker, commit_index, copy, f"rank {donor}")
        is_same_part = copy.part == self._config.part_of(worker.rank)
        _require(is_same_part, SOUND_STATE, f"rank {worker.rank} gets another shard than its own")
        has_own = ground_truth.has_own_state(self._config, worker.memory.local_buffers.points, commit_index)
        _require(has_own, SOUND_STATE, f"rank {worker.rank} lacks its own state of commit {commit_index}")

    def note_restored(self, worker, commit_index, copy, source):
        _require(
            copy and copy.commit_index == commit_index,
            SOUND_STATE,
            f"{source} has no whole commit {commit_index} for rank {worker.rank}",
        )
        # State that is not finite is doubted only once the controller has been told.
        _require(copy.flaw in ("", NOT_FINITE), SOUND_STATE, f"rank {worker.rank} gets state that is {copy.flaw}")

    def note_saved(self, agent, snapshot):
        for rank, copy in snapshot.regions.items():
            is_sound = copy.commit_index == snapshot.commit_index and not copy.flaw
            _require(
                is_sound, SOUND_STATE, f"{agent.name} saves {copy} of rank {rank} as commit {snapshot.commit_index}"
            )

    def note_ended_by_order(self, workers):
        """The controller may not itself destroy the last copy."""
        unusable = [worker for worker in workers if worker.is_unusable or worker in self._on_lost_hosts]
        if len(unusable) < len(workers):
            before = self._newest_in_ranks(without=unusable)
            after = self._newest_in_ranks(without=workers)
            _require(after >= before, NO_LOST_STEP, f"a healthy process with the last copy of commit {before} is ended")
