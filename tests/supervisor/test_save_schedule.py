"""When the controller orders snapshots and checkpoints, against a host that is as slow as a large model makes it."""

from itertools import pairwise

import pytest

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.policy.save_schedule import SaveSchedule

HOURS = 4 * 3600


class Host:
    """It takes a save when its step ends, and then works on it in the background. Time goes in whole seconds."""

    def __init__(self, stall, work, write=0, step=1, **schedule):
        self.schedule = SaveSchedule(pb.Schedule(snapshots=True, **schedule))
        self.snapshots = [0]
        self.checkpoints = []
        self.announced = []
        self.waits = 0  # saves that came while it was busy with the one before
        self.stall = stall
        self._work = work
        self._write = write
        self._step = step
        self._now = 0
        self._ordered = 0
        self._busy_until = work
        self._writing_until = 0

    def train(self, seconds):
        for now in range(self._now + 1, self._now + seconds):
            self._now = now
            self._report(now)
            self._ordered |= self.schedule.due(now, self._step)
            if interval := self.schedule.new_interval():
                self.announced.append(interval.seconds)
            if self._ordered and now % self._step == 0:
                self._save(now)
        return self

    def _report(self, now):
        if now == self._busy_until:
            result = pb.SaveResult(commit_index=self.snapshots[-1], stall_seconds=self.stall, work_seconds=self._work)
            self.schedule.note_save_result(result)
        for disk, until in ((False, self._busy_until), (True, self._writing_until)):
            if now < until:
                self.schedule.note_backlog(pb.SaveBacklog(disk=disk), now)

    def _save(self, now):
        self.waits += now < self._busy_until
        self.snapshots.append(now)
        self._busy_until = now + self._work
        if self._ordered & pb.SAVE:
            self.waits += now < self._writing_until
            self.checkpoints.append(now)
            self._writing_until = now + self._write
        self._ordered = 0

    @property
    def gaps(self):
        return [later - earlier for earlier, later in pairwise([*self.snapshots, self._now])]


def test_only_the_stall_counts_toward_the_interval():
    host = Host(stall=1, work=90).train(HOURS)
    assert (set(host.gaps[1:-1]), host.announced, host.waits) == ({200}, [200], 0)


def test_the_next_snapshot_waits_for_the_background_work_and_training_does_not():
    host = Host(stall=0.01, work=90).train(HOURS)
    assert 90 <= min(host.gaps[:-1]) <= max(host.gaps) <= 93 and not host.waits


@pytest.mark.parametrize("step", [1, 45, 290, 500])
@pytest.mark.parametrize("work", [90, 900, 2 * HOURS])
@pytest.mark.parametrize("checkpoints", [{}, {"checkpoint_seconds": 1800}, {"checkpoint_auto": True}])
def test_snapshots_are_never_more_than_ten_minutes_apart(step, work, checkpoints):
    host = Host(stall=20, work=work, write=2500, step=step, **checkpoints).train(HOURS // 2)
    assert max(host.gaps) <= 600


def test_a_slow_write_puts_checkpoints_off_and_no_snapshot():
    host = Host(stall=1, work=20, write=1500, checkpoint_seconds=300).train(HOURS)
    assert len(host.checkpoints) == 10 and max(host.gaps[1:]) <= 200 and not host.waits
    assert Host(stall=1, work=20, write=1500, checkpoint_seconds=300).train(1000).schedule.is_disk_behind(1000)


def test_the_interval_is_announced_again_only_after_a_large_change():
    host = Host(stall=0.01, work=1)
    for host.stall in (0.01, 0.05, 1, 1.5, 0.7, 30, 0.5):
        host.train(2000)
    assert host.announced == [2, 200, 600, 100]
    assert Host(stall=1, work=1, snapshot_seconds=50).train(2000).announced == []


def test_the_slowest_host_sets_the_interval():
    schedule = SaveSchedule(pb.Schedule(snapshots=True))
    for stall in (0.5, 2.0, 0.25):
        schedule.note_save_result(pb.SaveResult(commit_index=7, stall_seconds=stall))
    assert schedule.new_interval().seconds == 400


def test_a_snapshot_that_a_fault_has_cut_short_is_made_up_for():
    schedule = SaveSchedule(pb.Schedule(snapshots=True))
    schedule.due(0)
    schedule.note_save_result(pb.SaveResult(stall_seconds=20))
    assert [schedule.due(now) for now in (500, 599, 601)] == [pb.NO_ACTION, pb.SNAPSHOT, pb.NO_ACTION]
    schedule.note_group_stopped()
    assert schedule.due(605) == pb.SNAPSHOT
    schedule.note_save_result(pb.SaveResult(stall_seconds=20))
    schedule.note_group_stopped()
    assert schedule.due(700) == pb.NO_ACTION
