"""A callback that traces each call, and has a fault point in each."""

import random

import faults

import rankguard


class Recorder(rankguard.Callback):
    def on_save(self, incident):
        (incident.path / f"{incident.rank}.txt").write_text(f"step {incident.step}")
        random.random()
        faults.at("on_save", incident.step)

    def on_load(self, incident):
        faults.trace("load", files={path.name: path.read_text() for path in incident.path.iterdir()})

    def on_pause(self, incident):
        faults.trace("pause", step=incident.step)


def record(stage):
    def method(self, incident):
        faults.trace("callback", stage=stage, kind=incident.kind, culprit=incident.rank, step=incident.step)
        faults.at(stage)

    setattr(Recorder, stage, method)


for stage in ("on_stop", "on_clean", "on_rebuild_group", "on_repair", "on_resume"):
    record(stage)
