"""Reads the files that a run of the trainer has left."""

import hashlib
from pathlib import Path


def rows(name="lcurve.out"):
    return [line.split() for line in Path(name).read_text().splitlines() if not line.startswith("#")]


def steps(name="lcurve.out"):
    return [int(row[0]) for row in rows(name)]


def header(name="lcurve.out"):
    return Path(name).read_text().splitlines()[0].split()[2:]


def names(pattern="*.ckpt*", folder="."):
    return sorted(path.name for path in Path(folder).glob(pattern))


def results(folder="out"):
    """Every file and link, hidden ones too."""
    return {
        str(path.relative_to(folder)): str(path.readlink()) if path.is_symlink() else _content(path)
        for path in Path(folder).rglob("*")
        if path.is_symlink() or not path.is_dir()
    }


def _content(path):
    return path.read_text() if path.suffix in (".out", ".log") else hashlib.sha256(path.read_bytes()).hexdigest()
