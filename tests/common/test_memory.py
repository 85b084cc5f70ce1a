"""Available memory, on cgroup trees that the tests make."""

from types import SimpleNamespace

import psutil
import pytest

from rankguard.common.memory import available_memory

HOST = 10_000
NO_LIMIT_V1 = 9223372036854771712
V1 = "cgroup cgroup rw,memory"
V2 = "cgroup2 cgroup2 rw"


def v2(limit, usage, high="max", **counts):
    stat = "".join(f"{name} {value}\n" for name, value in counts.items())
    return {"memory.max": limit, "memory.high": high, "memory.current": usage, "memory.stat": stat}


def v1(limit, usage, **counts):
    stat = "".join(f"{name} {value}\n" for name, value in counts.items())
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}


CASES = {
    "no limit": (V2, "/", {"job/step": v2("max", 500)}, HOST),
    "a limit above the host's memory": (V2, "/", {"job/step": v2(50_000, 500)}, HOST),
    "own limit": (V2, "/", {"job/step": v2(1000, 400)}, 600),
    "cache is free and shared memory is not": (
        V2,
        "/",
        {"job/step": v2(1000, 1000, file=700, shmem=400, active_file=100, inactive_file=200, slab_reclaimable=5)},
        305,
    ),
    "an ancestor that others fill": (V2, "/", {"job/step": v2(1000, 100), "job": v2(2000, 1950)}, 50),
    "a leaf that counts no memory": (V2, "/", {"job/step": {}, "job": v2(2000, 500)}, 1500),
    "the throttle": (V2, "/", {"job/step": v2(1000, 100, high=700)}, 600),
    "over the limit": (V2, "/", {"job/step": v2(1000, 1200)}, 0),
    "a container's own root": (V2, "/job/step", {"": v2(1000, 300)}, 700),
    "v1 with no limit": (V1, "/", {"job/step": v1(NO_LIMIT_V1, 500)}, HOST),
    "v1": (
        V1,
        "/",
        {"job/step": v1(1000, 900, total_cache=800, total_shmem=500, total_active_file=100, total_inactive_file=200)},
        400,
    ),
    "v1 ancestor": (V1, "/", {"job/step": v1(NO_LIMIT_V1, 100), "job": v1(1000, 700)}, 300),
    "v1 unseen ancestor": (V1, "/job/step", {"": v1(NO_LIMIT_V1, 100, hierarchical_memory_limit=1000)}, 900),
    "v1 with no statistics": (V1, "/", {"job": {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 1}}, 999),
    "nonsense below a limit": (V2, "/", {"job/step": v2("?", 0), "job": v2(1000, 1)}, 999),
}


@pytest.fixture(autouse=True)
def host(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))


@pytest.mark.parametrize(("mount", "root", "groups", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(tmp_path, mount, root, groups, expected):
    (tmp_path / "cgroup").write_text("4:memory:/job/step\n0::/\n" if mount == V1 else "0::/job/step\n")
    mounts = [
        "1 0 0:1 / / rw - ext4 /dev/a rw",
        f"2 1 0:2 / {tmp_path}/cpu rw - cgroup cgroup rw,cpu",
        f"3 1 0:3 {root} {tmp_path}/c\\040groups rw shared:4 - {mount}",
    ]
    (tmp_path / "mountinfo").write_text("\n".join(mounts) + "\n")
    for group, files in groups.items():
        (folder := tmp_path / "c groups" / group).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (folder / name).write_text(f"{value}\n")
    assert available_memory(tmp_path) == expected


def test_with_no_cgroups_the_host_counts(tmp_path):
    assert available_memory(tmp_path) == HOST
