"""How much more memory this process can take, by the host's count and by the limits of its cgroups."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_PROCESS = Path("/proc/self")
_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")
# The kernel keeps shared memory on its lists of anonymous pages, so these counts leave it out.
_RECLAIMABLE_V1: tuple[str, ...] = ("total_active_file", "total_inactive_file")
_RECLAIMABLE_V2 = ("active_file", "inactive_file", "slab_reclaimable")


def available_memory(proc: Path = OWN_PROCESS) -> int:
    """In bytes. Page cache counts as available, and swap does not."""
    available: int = psutil.virtual_memory().available
    for folder in memory_cgroups(proc):
        with contextlib.suppress(OSError, ValueError):  # this group does not count memory
            available = min([available, *_room_under_limits(folder)])
    return max(available, 0)


def memory_cgroups(proc: Path = OWN_PROCESS) -> list[Path]:
    """The folders of the process's cgroup and of its visible ancestors, the nearest first.

    They are those of v1's memory controller if the host has one, and else those of v2.
    """
    try:
        groups = [line.split(":", 2) for line in _lines(proc / "cgroup")]
        mounts = [line.split(" ") for line in _lines(proc / "mountinfo")]
    except OSError:
        return []
    for controller, wanted_type in (("memory", "cgroup"), ("", "cgroup2")):
        for group in (Path(path) for _, controllers, path in groups if controller in controllers.split(",")):
            for _, _, _, root, point, *_, mounted_type, _, flags in mounts:
                is_wanted = mounted_type == wanted_type and controller in ("", *flags.split(","))
                if is_wanted and group.is_relative_to(_unescaped(root)):
                    inside = group.relative_to(_unescaped(root))
                    return [_unescaped(point) / folder for folder in (inside, *inside.parents)]
    return []


def unreclaimable_memory(folder: Path, counts: dict[str, int]) -> int:
    """What a cgroup holds beside its caches. `counts` are its `cgroup_counts`."""
    if (folder / "memory.limit_in_bytes").exists():
        usage = "memory.usage_in_bytes"
        reclaimable = _RECLAIMABLE_V1
    else:
        usage = "memory.current"
        reclaimable = _RECLAIMABLE_V2
    return max(int((folder / usage).read_text()) - sum(counts.get(name, 0) for name in reclaimable), 0)


def _room_under_limits(folder: Path) -> Iterator[int]:
    if (folder / "memory.limit_in_bytes").exists():
        counts = cgroup_counts(folder)
        # The second is the lowest of the ancestors' limits, which a container may have no folder for.
        limits = [int((folder / "memory.limit_in_bytes").read_text())]
        limits.append(counts.get("hierarchical_memory_limit", limits[0]))
    else:
        # Above memory.high nothing is killed, but a group that has nothing to reclaim all but stops.
        files = [file for file in (folder / "memory.max", folder / "memory.high") if file.exists()]
        limits = [int(text) for file in files if (text := file.read_text().strip()) != "max"]
        counts = cgroup_counts(folder) if limits else {}
    for limit in limits:
        yield limit - unreclaimable_memory(folder, counts)


def cgroup_counts(folder: Path) -> dict[str, int]:
    with contextlib.suppress(FileNotFoundError):  # a sandbox's kernel may have limits and no statistics
        return {name: int(value) for name, value in map(str.split, _lines(folder / "memory.stat"))}
    return {}


def _lines(path: Path) -> list[str]:
    return list(filter(None, path.read_text(errors="surrogateescape").split("\n")))


def _unescaped(field: str) -> Path:
    return Path(_OCTAL_ESCAPE.sub(lambda digits: chr(int(digits[1], 8)), field))
