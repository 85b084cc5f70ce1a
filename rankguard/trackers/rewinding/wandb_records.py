"""The run of Weights & Biases that a trainer logs to. An offline one is written anew from a journal of its records."""

import base64
import os
import shutil
from pathlib import Path
from typing import Any

from rankguard.trackers.rewinding import private
from rankguard.trackers.rewinding.journal import Clock, StageJournal
from rankguard.trackers.wandb_run import REPLACED, set_aside

_WANDB_FILES = ("wandb-*", "config.yaml", "output.log", "requirements.txt")


class WandbRecords:
    def __init__(self, run: Any, run_id: str, root: str, clock: Clock) -> None:
        """The run becomes that of this id, which a run that the script has started in a later process is not."""
        self._handles = [run]  # the script may hold any of them
        self._id = run_id
        self._own = (Path(run.settings.root_dir), run.id)
        self._root = Path(root)
        self._journal = StageJournal(self._root, "wandb", clock) if run.offline else None
        self._first_records: list[bytes] | None = None  # from before the training, which each process makes itself
        if self._journal:
            private.mark(run)
        if run.id != run_id:
            self._restart()
        self._watch()

    def before_save(self) -> None:
        """Each record is in the journal at once."""

    def rewind(self, time: int) -> None:
        if not (self._journal and self._journal.has_any_from(time)):
            return
        self._restart()
        self._journal.cut(time)
        for entry in self._journal.entries():
            private.publish_again(self._handles[-1], base64.b64decode(entry))
        self._watch()

    def release(self) -> None:
        private.stop_watching_records(self._handles[-1])

    def _watch(self) -> None:
        if journal := self._journal:
            private.watch_records(self._handles[-1], lambda data: journal.append(base64.b64encode(data).decode()))

    def _restart(self) -> None:
        import wandb

        old = self._handles[-1]
        settings = private.settings_for_restart(old, self._id, str(self._root))
        config = old.config.as_dict()
        self.release()
        old.finish()
        if self._journal:
            if self._first_records is None:
                self._first_records = list(private.records_before_mark(Path(old.settings.sync_file)))
            set_aside(*self._own)
            set_aside(self._root, self._id)
        run = wandb.init(settings=settings, config=config, resume=None if self._journal else "allow")
        for handle in self._handles:
            private.become(handle, run)
        self._handles.append(run)
        if self._journal:
            self._link_files(Path(run.dir))
            for data in self._first_records or ():
                private.publish_again(run, data)

    def _link_files(self, target: Path) -> None:
        """Records name media by their paths in the run's folder."""
        for root, run_id in dict.fromkeys([(self._root, self._id), self._own]):
            for file in sorted(root.glob(f"{REPLACED}/*/run-{run_id}.wandb"), reverse=True):
                source = file.with_name("files")
                for path in source.rglob("*"):
                    if not (path.is_dir() or (path.parent == source and any(map(path.match, _WANDB_FILES)))):
                        _link(path, target / path.relative_to(source))


def _link(source: Path, target: Path) -> None:
    if os.path.lexists(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy(source, target, follow_symlinks=False)
