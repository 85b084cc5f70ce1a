"""Where an export goes. It appears only when it is complete, and replaces nothing."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.state.disk.folder import enclosing_checkpoint
from rankguard.state.disk.publishing import discard, draft_for, sync


def check_output(out: Path, is_file: bool) -> None:
    if checkpoint := enclosing_checkpoint(out):
        raise UsageError(f"{out} is a checkpoint's place or lies in one ({checkpoint}); name another OUT")
    if os.path.lexists(out) and (is_file or not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists{'' if is_file else ' and is no empty folder'}; remove it, or name another OUT")


@contextlib.contextmanager
def drafting(out: Path, is_file: bool) -> Iterator[Path]:
    """Yields the file or the empty folder to write."""
    exists = out.is_dir()  # it may be a mount point or the working directory, so it is filled and not replaced
    draft = draft_for(out / "export" if exists else out)
    try:
        (draft.parent if is_file else draft).mkdir(parents=True, exist_ok=True)
        yield draft
        for path in (*draft.rglob("*"), draft):
            sync(path)
        if exists:
            for path in list(draft.iterdir()):
                path.rename(out / path.name)
        else:
            draft.rename(out)
        sync(draft.parent)
    finally:
        discard(draft)
