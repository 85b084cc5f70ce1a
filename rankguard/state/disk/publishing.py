"""Changes to a folder of checkpoints, each of which happens wholly or not at all, whenever the writer dies."""

import contextlib
import ctypes
import errno
import glob
import os
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

DRAFT = ".partial-"
TRASH = ".deleted-"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def draft_for(final: Path) -> Path:
    """A hidden name to write under. Nothing is made."""
    return final.with_name(f"{DRAFT}{final.name}-{secrets.token_hex(4)}")


def publish(draft: Path, final: Path) -> None:
    """Gives a file or a folder its name, in place of an older one. A file never displaces a folder."""
    sync_tree(draft)
    if is_real_folder(draft) and os.path.lexists(final):
        _exchange(draft, final)
        discard(draft)
    else:
        draft.replace(final)
    sync(final.parent)


def relink(link: Path, target: Path) -> None:
    """The target lies beside the link, and is named so: the folder may be moved."""
    draft = draft_for(link)
    try:
        draft.symlink_to(target.name)
        publish(draft, link)
    finally:
        discard(draft)


def retain(ranked: Sequence[Path], keep: int, newest: Path) -> None:
    """Keeps the first `keep`, and the one that was just published, wherever it ranks."""
    for path in ranked[keep:]:
        if path != newest:
            retire(path)


def retire(path: Path) -> None:
    """It loses its name first, so that no half of it is taken for a checkpoint."""
    with contextlib.suppress(FileNotFoundError):
        discard(path.rename(path.with_name(f"{TRASH}{path.name}")))


def sweep(folder: Path, prefix: str = "") -> list[str]:
    """Removes what a killed writer left of names that begin so, and returns those of the partial folders."""
    drafts, trash = (sorted(folder.glob(f"{kind}{glob.escape(prefix)}*")) for kind in (DRAFT, TRASH))
    partial = [path.name for path in drafts if is_real_folder(path)]
    for path in drafts + trash:
        discard(path)
    return partial


def sync_tree(path: Path) -> None:
    """A file; or a folder, whose files must be synced already."""
    if is_real_folder(path):
        for folder, _, _ in os.walk(path, topdown=False):
            sync(Path(folder))
    elif not path.is_symlink():
        sync(path)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(fd)


def discard(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _exchange(draft: Path, final: Path) -> None:
    """A plain rename cannot replace a folder. NFS cannot exchange two names, so there the old one goes first."""
    if ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(final), _RENAME_EXCHANGE):
        old = final.rename(draft_for(final))
        draft.rename(final)
        old.rename(draft)
