"""What --bind_core, --bind_numa and --numa_binding come to, for each worker and for the controller."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from rankguard.common.files import read_file
from rankguard.errors import UsageError
from rankguard.faults.phrases import count, rank_list
from rankguard.launcher.config import binding_values, values
from rankguard.launcher.config.binding.topology import Cpus, Topology
from rankguard.launcher.config.json_input import MAX_JSON_BYTES, json_object
from rankguard.launcher.config.options import Bindings, Ids
from rankguard.launcher.config.sources.settings import Settings
from rankguard.launcher.system.linux import bind_memory

_OPTIONS = ("bind_core", "bind_numa", "numa_binding")
_MODES = {"bind_cpu_mode": ("cpu", "numa", "none"), "bind_memory_mode": ("numa", "none")}


def plan_bindings(
    settings: Settings, workers: int, environment: Mapping[str, str], topology: Topology | None = None
) -> Bindings:
    settings.choose_between(("bind_core", "bind_numa"), ("numa_binding",))
    asked = [option for option in _OPTIONS if settings[option]]
    if not asked:
        return Bindings()
    if settings["numa_binding"] and len(asked) > 1:
        raise UsageError(f"--numa_binding and --{asked[0]} contradict each other")
    planner = _BindingPlanner(settings, topology or Topology(), _devices(workers, environment))
    if settings["numa_binding"]:
        planner.near_devices(settings["numa_binding"])
    elif isinstance(settings["bind_numa"], Path):
        with _refusing(settings, "bind_numa"):
            planner.from_file(settings["bind_numa"])
    else:
        with _refusing(settings, "bind_numa"):
            planner.to_nodes(settings["bind_numa"])
        with _refusing(settings, "bind_core"):
            planner.to_cores(settings["bind_core"])
    return planner.finish()


class _BindingPlanner:
    def __init__(self, settings: Settings, topology: Topology, devices: list[str]) -> None:
        self._settings = settings
        self._topology = topology
        self._devices = devices
        self._plan = Bindings(devices)

    def near_devices(self, mode: str) -> None:
        for cpus, devices in self._cpu_pools().items():
            if mode == "exclusive":
                self._share(cpus, devices)
                continue
            if mode == "core-complex":
                choices = self._topology.complexes(cpus)
            else:
                choices = [self._topology.socket_around(cpus) if mode == "socket" else cpus]
            self._plan.cpus |= {device: choices[index % len(choices)] for index, device in enumerate(devices)}

    def to_nodes(self, wanted: bool | Ids | None) -> None:
        if wanted is True:
            wanted = self._a_node_each()
        if wanted:
            self._plan.cpus = self._cpus_of(wanted)
            self._plan.memory = dict(wanted)

    def to_cores(self, wanted: bool | Ids) -> None:
        if wanted is True and not (self._plan.cpus or self._topology.gpu_nodes(len(self._devices))):
            self._share(self._topology.allowed, self._devices)
        elif wanted is True:
            for cpus, devices in self._cpu_pools().items():
                self._share(cpus, devices)
        elif wanted:
            self._plan.cpus |= _checked(wanted, self._topology.allowed, "CPU")

    def from_file(self, path: Path) -> None:
        data = read_file(path, MAX_JSON_BYTES)
        document = json_object(data)
        modes = dict.fromkeys(_MODES, "none") | _section(document, "bind_config")
        if unknown := [*(document.keys() - {"bind_config", "bind_cpu", "bind_memory"}), *(modes.keys() - _MODES)]:
            raise ValueError(f"has the unknown key {unknown[0]!r}")
        for key, choices in _MODES.items():
            if modes[key] not in choices:
                raise ValueError(f"has a {key} that is not one of {', '.join(choices)}")
        if modes["bind_cpu_mode"] == "cpu":
            self._plan.cpus = _checked(_entries(document, "bind_cpu"), self._topology.allowed, "CPU")
        elif modes["bind_cpu_mode"] == "numa":
            self._plan.cpus = self._cpus_of(_entries(document, "bind_cpu"))
        if modes["bind_memory_mode"] == "numa":
            self._plan.memory = _checked(_entries(document, "bind_memory"), self._topology.nodes, "NUMA node")
        self._plan.variables = {"MSRUN_BIND_FILE": str(path), "MSRUN_BIND_FILE_HASH": hashlib.sha256(data).hexdigest()}

    def finish(self) -> Bindings:
        plan = self._plan
        settings = self._settings
        try:
            with ThreadPoolExecutor(1) as probe:  # a memory policy belongs to one thread
                list(probe.map(bind_memory, set(plan.memory.values())))
        except OSError as error:
            problem = f"cannot bind memory: {error.strerror} (a container needs CAP_SYS_NICE for that)"
            if isinstance(settings["bind_numa"], Path):
                raise settings.refusal("bind_numa", problem) from None
            settings.warnings.append(f"--bind_numa {problem}; only CPUs are bound")
            plan.memory = {}
        bound = plan.cpus.keys() | plan.memory.keys()
        if bound and (free := [rank for rank, device in enumerate(self._devices) if device not in bound]):
            settings.warnings.append(f"the binding has no entry for local {rank_list(free)}, left unbound")
        return plan

    def _a_node_each(self) -> Ids:
        usable = self._topology.usable_nodes
        if len(usable) < len(self._devices):
            self._settings.warnings.append(
                f"--bind_numa=True binds nothing: {count(len(usable), 'NUMA node')} for {len(self._devices)} workers"
            )
            return {}
        home_nodes = self._topology.home_nodes(len(self._devices))
        return {device: frozenset([home]) for device, home in zip(self._devices, home_nodes, strict=True)}

    def _cpus_of(self, nodes: Ids) -> Ids:
        known = self._topology.nodes
        _checked(nodes, self._topology.usable_nodes, "NUMA node")
        return {key: frozenset(cpu for node in ids for cpu in known[node]) for key, ids in nodes.items()}

    def _cpu_pools(self) -> dict[Cpus, list[str]]:
        """The workers that draw on each pool of CPUs: the nodes that they are bound to, else their home node."""
        pools: dict[Cpus, list[str]] = {}
        for device, home in zip(self._devices, self._topology.home_nodes(len(self._devices)), strict=True):
            pools.setdefault(self._plan.cpus.get(device) or self._topology.nodes[home], []).append(device)
        return pools

    def _share(self, cpus: Cpus, devices: list[str]) -> None:
        """Whole cores where there are enough. The first workers get those left over."""
        units = self._topology.cores(cpus)
        if len(units) < len(devices):
            units = [frozenset([cpu]) for core in units for cpu in sorted(core)]
        if len(units) < len(devices):
            self._settings.warnings.append(f"{len(devices)} workers are bound to {count(len(cpus), 'CPU')}, and share")
            units = [units[index % len(units)] for index in range(len(devices))]
        each, extra = divmod(len(units), len(devices))
        for index, device in enumerate(devices):
            share = units[index * each + min(index, extra) : (index + 1) * each + min(index + 1, extra)]
            self._plan.cpus[device] = frozenset().union(*share)


def _devices(workers: int, environment: Mapping[str, str]) -> list[str]:
    """msrun's keys name physical devices."""
    listed = values.names(environment.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    if listed and not (all(map(str.isdecimal, listed)) and len(set(listed)) >= workers):
        raise UsageError(f"to bind {count(workers, 'worker')}, ASCEND_RT_VISIBLE_DEVICES must list as many device ids")
    return [f"device{number}" for number in sorted(set(map(int, listed)))[:workers] or range(workers)]


def _checked(wanted: Ids, available: Collection[int], noun: str) -> Ids:
    for key, ids in wanted.items():
        if absent := ids.difference(available):
            here = rank_list(available).partition(" ")[2]
            raise ValueError(f"gives {key} {noun} {min(absent)}, which is not available; this job may use {here}")
    return wanted


def _section(document: Mapping[str, object], name: str) -> dict[str, object]:
    if not isinstance(section := document.get(name, {}), dict):
        raise ValueError(f"has a {name} that is not a JSON object")
    return section


def _entries(document: Mapping[str, object], name: str) -> Ids:
    entries = {}
    for key, ids in _section(document, name).items():
        if isinstance(ids, dict) and ids.keys() != {"main"}:
            raise ValueError(f'must give {key} "main" alone: MindSpore\'s other threads do not exist here')
        entries[binding_values.device_key(key)] = binding_values.id_set(ids["main"] if isinstance(ids, dict) else ids)
    return entries


@contextmanager
def _refusing(settings: Settings, option: str) -> Iterator[None]:
    try:
        yield
    except ValueError as problem:
        raise settings.refusal(option, problem) from None
