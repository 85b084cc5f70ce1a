"""The process group that one FormGroup order gives rise to."""

from collections import defaultdict


class SimGroup:
    def __init__(self, job, generation):
        self.generation = generation
        self.members = {}  # by rank
        self.broken = False  # some member has closed its sockets
        # Ground truth, which no worker reads.
        self.passed = {}  # by rank: the last commit index whose vote it has passed
        self.voted = 0  # the last commit index for which every rank has voted
        self.bad_update_commit = None  # whose update is not finite, on all ranks
        self.bad_loss_commit = None  # for which some rank has voted with a loss that is not finite
        self._job = job
        self._collectives = defaultdict(dict)

    def contribute(self, name, rank, value):
        """Returns the values of this collective by rank, to which the other ranks add theirs."""
        values = self._collectives[name]
        values[rank] = value
        if len(values) == self._job.config.world_size:
            if name[0] == "vote":
                self.voted = name[1]
            self.wake()
        return values

    def is_complete(self, values):
        return len(values) == self._job.config.world_size and not self._is_partitioned()

    def abort(self):
        if not self.broken:
            self.broken = True
            self.wake()

    def wake(self):
        for member in self.members.values():
            member.wake()

    def _is_partitioned(self):
        now = self._job.clock.now
        return self._job.config.hosts > 1 and any(m.agent.partitioned_until > now for m in self.members.values())
