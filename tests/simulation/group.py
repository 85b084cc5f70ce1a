"""The process group that one Form gives rise to."""

from collections import defaultdict

from simulation.state import NOT_FINITE


class Group:
    def __init__(self, job, generation):
        self.generation = generation
        self.members = {}  # by rank
        self.broken = False  # some member has closed its sockets
        self.passed = {}  # by rank: the last commit vote that it saw pass
        self.voted = 0  # the last commit index for which every rank has voted
        self.poisoned_commit = None  # whose update is not finite, on all ranks
        self.offers = {}  # by donor
        self._job = job
        self._meetings = defaultdict(list)

    def arrive(self, name, value):
        meeting = self._meetings[name]
        meeting.append(value)
        if len(meeting) == self._job.setup.world_size:
            self.voted = name[1] if name[0] == "gate" else self.voted
            self.wake()
        return meeting

    def is_over(self, meeting):
        return len(meeting) == self._job.setup.world_size and not self._is_split()

    def poison_at(self, commit_index):
        return NOT_FINITE if commit_index == self.poisoned_commit else ""

    def break_up(self):
        if not self.broken:
            self.broken = True
            self.wake()

    def wake(self):
        for member in self.members.values():
            member.wake()

    def _is_split(self):
        now, hosts = self._job.clock.now, self._job.setup.hosts
        return hosts > 1 and any(member.agent.apart_until > now for member in self.members.values())
