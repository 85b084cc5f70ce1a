"""protobuf frees nothing that a message has held until the message itself goes, so none may be rewritten for ever."""

import psutil

from rankguard.launcher.controller.failover_record import Recollection
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.job.incident_history import Annals

TEXT, TIMES = "x" * (1 << 20), 200


def copies_kept_by(action):
    before = psutil.Process().memory_info().rss
    for _ in range(TIMES):
        action()
    return (psutil.Process().memory_info().rss - before) / len(TEXT)


def test_an_agent_keeps_only_the_last_memo_and_roster():
    recollection = Recollection()
    memo, roster = pb.Memo(job=pb.JobSpec(task=TEXT)), pb.Roster(scribes=[TEXT])
    assert copies_kept_by(lambda: recollection.note_order(pb.Order(memo=memo))) < TIMES / 10
    assert copies_kept_by(lambda: recollection.note_order(pb.Order(roster=roster))) < TIMES / 10
    assert (recollection.for_hello().memo, recollection.for_hello().roster) == (memo, roster)


def test_the_annals_keep_only_the_last_checkpoint():
    annals, stored = Annals(), pb.Stored(on_disk=True, path=TEXT)
    resumed = pb.Order(notice=pb.Notice(event="resumed", fields_json=f'{{"step": 1, "path": "{TEXT}"}}'))
    assert copies_kept_by(lambda: annals.note_stored(stored, 0.0)) < TIMES / 10
    assert copies_kept_by(lambda: annals.note_order(resumed, 0.0)) < TIMES / 10
    assert annals.moved_by(0).checkpoints == TIMES
