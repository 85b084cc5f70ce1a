"""How this host's CPUs are grouped, from sysfs. Only CPUs that the launcher may use are counted."""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from rankguard.launcher.config.binding_values import id_set
from rankguard.launcher.system.accelerators import find_accelerators

Cpus = frozenset[int]


class Topology:
    def __init__(self, sysfs: Path = Path("/sys"), allowed: Cpus | None = None) -> None:
        self._sysfs = sysfs
        self.allowed = allowed or frozenset(os.sched_getaffinity(0))
        lists = {int(path.parent.name[4:]): path for path in sysfs.glob("devices/system/node/node[0-9]*/cpulist")}
        self.nodes = {node: _listed(lists[node]) & self.allowed for node in sorted(lists)} or {0: self.allowed}

    @property
    def usable_nodes(self) -> list[int]:
        return [node for node, cpus in self.nodes.items() if cpus]

    def gpu_nodes(self, workers: int) -> list[int] | None:
        """The NUMA node of each worker's GPU, where all have one and there is a choice."""
        addresses = find_accelerators().pci_addresses if len(self.usable_nodes) > 1 else ()
        near = [int(self._read(f"bus/pci/devices/{address}/numa_node") or -1) for address in addresses[:workers]]
        return near if len(near) == workers and set(near) <= set(self.usable_nodes) else None

    def home_nodes(self, workers: int) -> list[int]:
        """Each worker's NUMA node: its GPU's, else an even spread."""
        usable = self.usable_nodes
        return self.gpu_nodes(workers) or [usable[worker * len(usable) // workers] for worker in range(workers)]

    def cores(self, cpus: Cpus) -> list[Cpus]:
        return _grouped(cpus, lambda cpu: self._about(cpu, "topology/thread_siblings_list") or cpu)

    def complexes(self, cpus: Cpus) -> list[Cpus]:
        """Groups that share their last cache, the largest first."""
        return sorted(_grouped(cpus, self._last_cache), key=len, reverse=True)

    def socket_around(self, cpus: Cpus) -> Cpus:
        sockets = _grouped(self.allowed, lambda cpu: self._about(cpu, "topology/physical_package_id"))
        return next(socket for socket in sockets if min(cpus) in socket)

    def _last_cache(self, cpu: int) -> str:
        caches = self._sysfs.glob(f"devices/system/cpu/cpu{cpu}/cache/index*")
        last = max(caches, key=lambda cache: int(self._read(cache / "level") or 0), default=None)
        return self._read(last / "shared_cpu_list") if last else ""

    def _about(self, cpu: int, name: str) -> str:
        return self._read(f"devices/system/cpu/cpu{cpu}/{name}")

    def _read(self, name: str | Path) -> str:
        """Empty where the kernel does not say, as in some containers."""
        path = self._sysfs / name
        return path.read_text().strip() if path.exists() else ""


def _listed(path: Path) -> Cpus:
    text = path.read_text().strip()
    return id_set(text) if text else frozenset()  # a node may have only memory


def _grouped(cpus: Cpus, key: Callable[[int], object]) -> list[Cpus]:
    groups = defaultdict(set)
    for cpu in sorted(cpus):
        groups[key(cpu)].add(cpu)
    return [frozenset(group) for group in groups.values()]
