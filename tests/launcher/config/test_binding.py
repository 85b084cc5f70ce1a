"""Bindings on a made-up host: 2 sockets of 2 NUMA nodes, each with 2 caches of 2 cores of 2 threads."""

import errno
import json

import pytest

from rankguard.errors import UsageError
from rankguard.launcher.config.binding import plan, topology
from rankguard.launcher.config.sources import command_line
from rankguard.launcher.config.sources.settings import Settings
from rankguard.launcher.system.accelerators import Accelerators


@pytest.fixture
def bind(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    def span(cpu, width):
        return f"{cpu - cpu % width}-{cpu - cpu % width + width - 1}"

    for cpu in range(32):
        write(f"devices/system/node/node{cpu // 8}/cpulist", span(cpu, 8))
        write(f"devices/system/cpu/cpu{cpu}/topology/physical_package_id", cpu // 16)
        write(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", span(cpu, 2))
        for index, (level, width) in enumerate([(1, 2), (3, 4)]):
            write(f"devices/system/cpu/cpu{cpu}/cache/index{index}/level", level)
            write(f"devices/system/cpu/cpu{cpu}/cache/index{index}/shared_cpu_list", span(cpu, width))
    write("devices/system/node/node4/cpulist", "")
    monkeypatch.setattr(plan, "bind_memory", lambda nodes: None)

    def bind(*flags, workers=2, gpus_on=(), allowed=range(32), **variables):
        for gpu, node in enumerate(gpus_on):
            write(f"bus/pci/devices/gpu{gpu}/numa_node", node)
        found = Accelerators("cuda", len(gpus_on), tuple(f"gpu{gpu}" for gpu in range(len(gpus_on))))
        monkeypatch.setattr(topology, "find_accelerators", lambda: found)
        settings = Settings(command_line.parse([*flags, "task"]).typed, {}, {})
        bindings = plan.plan_bindings(settings, workers, variables, topology.Topology(tmp_path, frozenset(allowed)))
        bind.warnings = " ".join(settings.warnings)
        return [bindings.of(rank) for rank in range(workers)]

    return bind


def cpus(first, last, *nodes):
    return list(range(first, last + 1)), list(nodes)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--numa_binding=node", [cpus(24, 31), cpus(24, 31), cpus(24, 31), cpus(0, 7)]),
        ("--numa_binding=socket", [cpus(16, 31), cpus(16, 31), cpus(16, 31), cpus(0, 15)]),
        ("--numa_binding=exclusive", [cpus(24, 27), cpus(28, 29), cpus(30, 31), cpus(0, 7)]),
        ("--numa_binding=core-complex", [cpus(24, 27), cpus(28, 31), cpus(24, 27), cpus(0, 3)]),
        ("--bind_core=TRUE", [cpus(24, 27), cpus(28, 29), cpus(30, 31), cpus(0, 7)]),
        ("--bind_numa=true", [cpus(24, 31, 3), cpus(24, 31, 3), cpus(24, 31, 3), cpus(0, 7, 0)]),
    ],
)
def test_workers_stay_near_their_gpus(bind, flag, expected):
    assert bind(flag, workers=4, gpus_on=[3, 3, 3, 0]) == expected


def test_without_gpus_the_allowed_cpus_are_split_evenly(bind):
    assert bind("--bind_core=true") == [cpus(0, 15), cpus(16, 31)]
    assert bind("--bind_core=true", allowed=[2, 3]) == [cpus(2, 2), cpus(3, 3)]
    assert bind("--bind_core=true", workers=3, allowed=[2, 3]) == [cpus(2, 2), cpus(3, 3), cpus(2, 2)]
    assert "3 workers are bound to 2 CPUs" in bind.warnings


def test_too_few_nodes_bind_nothing(bind):
    assert bind("--bind_numa=true", workers=5) == [([], [])] * 5
    assert "4 NUMA nodes for 5 workers" in bind.warnings


def test_entries_go_by_key_and_physical_device(bind):
    flag = '--bind_core={"device5": ["1 - 3", "8"], "scheduler": ["0"], "device2": ["4,5"]}'
    assert bind(flag, workers=3, ASCEND_RT_VISIBLE_DEVICES="7,5,2") == [cpus(4, 5), ([1, 2, 3, 8], []), ([], [])]
    assert "no entry for local rank 2" in bind.warnings


def test_bind_core_picks_the_cpus_and_bind_numa_the_memory(bind):
    nodes = '--bind_numa={"device0": ["1"], "device1": ["1"]}'
    assert bind(nodes, '--bind_core={"device1": ["0"]}') == [cpus(8, 15, 1), cpus(0, 0, 1)]
    assert bind(nodes, "--bind_core=true") == [cpus(8, 11, 1), cpus(12, 15, 1)]


@pytest.mark.parametrize(
    ("mode", "entry", "expected"), [("cpu", {"main": "0-3"}, cpus(0, 3, 4)), ("numa", 2, cpus(16, 23, 4))]
)
def test_the_file_overrides_bind_core(bind, tmp_path, mode, entry, expected):
    config = {"bind_cpu_mode": mode, "bind_memory_mode": "numa"}
    text = json.dumps({"bind_config": config, "bind_cpu": {"device0": entry}, "bind_memory": {"device0": 4}})
    (tmp_path / "bind.json").write_text(text, "utf-8-sig")
    assert bind(f"--bind_numa={tmp_path}/bind.json", "--bind_core=true", workers=1) == [expected]


def test_where_memory_cannot_be_bound(bind, monkeypatch):
    def forbidden(nodes):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(plan, "bind_memory", forbidden)
    assert bind("--bind_numa=true") == [cpus(0, 7), cpus(16, 23)]
    assert "cannot bind memory" in bind.warnings


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ('--bind_core={"device0": ["30-32"]}', "gives device0 CPU 32, which is not available; this job may use 0-31"),
        ('--bind_numa={"device0": ["9"]}', "gives device0 NUMA node 9"),
        ('--bind_core={"gpu0": ["0"]}', "has the key 'gpu0'"),
        ('--bind_core={"device0": ["3-1"]}', "'3-1', which is not an id"),
        ('--bind_core={"device0": ["0-999999999"]}', "is not an id"),
        ('--bind_core={"device0": ["0"], "device0": ["1"]}', "twice"),
        ("--bind_core={device0:[0]}", "is not valid JSON"),
        ("--bind_core=0-3", "is not True, False or JSON"),
        ("--bind_numa=none.json", "cannot be read"),
    ],
)
def test_refusals(bind, flag, named):
    with pytest.raises(UsageError) as caught:
        bind(flag)
    assert str(caught.value).startswith(flag.partition("=")[0]) and named in str(caught.value)
