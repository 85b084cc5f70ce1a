"""`resume_from_checkpoint` beside rankguard's own state, which wins.

A later set-up must see the TrainerState that the first has loaded. That checkpoint may be gone by then, and a newer
one may be half written, so the text of the state is kept.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from rankguard.integrations.transformers import private
from rankguard.worker import TrainerLoop


class Resumption:
    def __init__(self, loop: TrainerLoop, trainer: Any, given: Any) -> None:
        """`given` is the script's `resume_from_checkpoint`."""
        self._loop = loop
        self._trainer = trainer
        self.checkpoint, self._state = loop.remember("resumed from", lambda: _read(given, trainer.args.output_dir))
        self.to_load = None if loop.resumes else self.checkpoint or given
        if given and loop.resumes:
            loop.inform("the job goes on from rankguard's state, so resume_from_checkpoint is not loaded")

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        if not (self._loop.resumes and self._state):
            yield
            return
        with tempfile.TemporaryDirectory() as folder, private.taking_state_from(self._trainer, folder):
            Path(folder, TRAINER_STATE_NAME).write_text(self._state, "utf-8")
            yield


def _read(given: Any, output_dir: str) -> tuple[str, str]:
    """The checkpoint's path and its state. Where there is none to read, the trainer says what is wrong."""
    checkpoint = get_last_checkpoint(output_dir) if given is True else given
    if checkpoint and (file := Path(checkpoint, TRAINER_STATE_NAME)).is_file():
        return os.fspath(checkpoint), file.read_text("utf-8")
    return "", ""
