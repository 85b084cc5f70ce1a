"""An offline run of Weights & Biases. That can neither be resumed nor taken back, so it is written anew instead."""

import os
import secrets
import tempfile
from pathlib import Path
from typing import Any

from rankguard.errors import UsageError
from rankguard.trackers.journal import Row
from rankguard.trackers.run import Run

REPLACED = "replaced"

_OUR_ARGUMENTS = ("dir", "mode", "reinit", "resume", "resume_from", "fork_from")
# The console and the machine's statistics would cover only the time since the last fault.
_SETTINGS = {"console": "off", "quiet": True, "x_disable_stats": True, "x_disable_machine_info": True}


class WandbRun(Run):
    def __init__(self, folder: str | os.PathLike[str], **arguments: Any) -> None:
        """`arguments` are for `wandb.init`."""
        if ours := [name for name in _OUR_ARGUMENTS if name in arguments]:
            raise UsageError(f"WandbRun takes no {ours[0]!r}: it writes one offline run into its folder")
        turn_off_error_reports()
        import wandb

        super().__init__(folder, "wandb-journal.jsonl")
        self._wandb: Any = wandb
        self._arguments = arguments
        self.run: Any = None  # on rank 0 after a `log`; another takes its place after a fault

    def _open(self, rows: list[Row]) -> None:
        run_id = self._arguments.get("id") or self._stored_id()
        if self._wandb.run:  # an earlier attempt may have made a WandbRun of its own
            self._wandb.run.finish()
        set_aside(self.folder, run_id)
        arguments = self._arguments | {"id": run_id, "settings": self._settings()}
        self.run = self._wandb.init(dir=self.folder, mode="offline", **arguments)
        for row in rows:
            self._add(row)

    def _settings(self) -> dict[str, Any]:
        given = self._arguments.get("settings") or {}
        return _SETTINGS | (given if isinstance(given, dict) else given.model_dump(exclude_unset=True))

    def _stored_id(self) -> str:
        path = self.folder / "wandb-id.txt"
        if not (path.exists() and path.read_text()):
            path.write_text(secrets.token_hex(4))
        return path.read_text().strip()

    def _add(self, row: Row) -> None:
        self.run.log(row.values | {"_timestamp": row.time}, step=row.step)

    def _replace_last(self, row: Row) -> None:
        self._add(row)  # wandb keeps a step's row open until a later step comes

    def _close(self) -> None:
        if self.run:
            self.run.finish()
            self.run = None


def turn_off_error_reports() -> None:
    """Offline mode alone does not."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def set_aside(folder: Path, run_id: str) -> None:
    """Moves the run's offline files to where `wandb sync` does not look."""
    for file in list(folder.glob(f"wandb/offline-run-*/run-{run_id}.wandb")):
        old = file.parent
        (folder / REPLACED).mkdir(exist_ok=True)
        old.rename(tempfile.mkdtemp(prefix=f"{old.name}.".removeprefix("offline-"), dir=folder / REPLACED))
