"""The options of `rankguard run`: their table, and the checks that come before any process starts."""

import argparse
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankguard.errors import UsageError
from rankguard.modes import Modes, modes_from
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import family_of

MAX_LOCAL_WORKERS = 1024
_INJECTABLE = ("exit", "device", "communication", "memory", "user", "result")
_INJECT_ALIASES = {"kill": "exit", "link": "communication"}


@dataclass(frozen=True)
class Options:
    script: str
    script_args: tuple[str, ...]
    world_size: int
    address: str
    port: int  # 0 for any free one
    log_dir: Path
    max_restarts: int | None
    injections: tuple[pb.Injection, ...]
    preload: tuple[str, ...] | None  # beside the framework; None for no template at all
    modes: Modes

    @property
    def family(self) -> socket.AddressFamily:
        return family_of(self.address)

    def endpoint(self, port: int) -> str:
        return f"[{self.address}]:{port}" if self.family == socket.AF_INET6 else f"{self.address}:{port}"


def _whole_number(low: int, high: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.strip().isdecimal() and low <= int(text) and (high is None or int(text) <= high):
            return int(text)
        span = f"from {low} to {high}" if high else f"from {low} up"
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {span}")

    return parse


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _injections(text: str) -> list[pb.Injection]:
    injections = []
    for item in _names(text) or [text]:
        kind, *numbers = item.split(":")
        kind = _INJECT_ALIASES.get(kind, kind)
        if len(numbers) != 2 or not all(number.isdecimal() and len(number) < 10 for number in numbers):
            raise argparse.ArgumentTypeError(f"{item!r} is not KIND:RANK:STEP, as in exit:2:30")
        if kind not in _INJECTABLE:
            raise argparse.ArgumentTypeError(f"unknown kind in {item!r}; the kinds are {', '.join(_INJECTABLE)}")
        injections.append(pb.Injection(kind=kind, rank=int(numbers[0]), step=int(numbers[1])))
    return injections


FLAGS: dict[str, dict[str, Any]] = {
    "worker_num": {
        "type": _whole_number(1),
        "metavar": "N",
        "help": "ranks in the job (default: --local_worker_num, else 1)",
    },
    "local_worker_num": {
        "type": _whole_number(1),
        "metavar": "N",
        "help": "ranks on this host, which must be all of them (default: --worker_num)",
    },
    "master_addr": {
        "default": "127.0.0.1",
        "metavar": "HOST",
        "help": "the controller's host, which must be this one (default: 127.0.0.1)",
    },
    "master_port": {
        "type": _whole_number(0, 65535),
        "default": 0,
        "metavar": "PORT",
        "help": "the controller's port (default: a free one)",
    },
    "log_dir": {
        "type": Path,
        "default": Path("rankguard_logs"),
        "metavar": "DIR",
        "help": "folder for worker_N.log, scheduler.log and events.jsonl (default: rankguard_logs)",
    },
    "max_restarts": {
        "type": _whole_number(0, 2**31 - 1),
        "metavar": "N",
        "help": "recoveries allowed without progress (default: 3; 0 for a script that does not use the API)",
    },
    "inject": {
        "type": _injections,
        "action": "extend",
        "default": [],
        "metavar": "KIND:RANK:STEP",
        "help": f"strike once with a fault: {', '.join(_INJECTABLE)}; may be repeated",
    },
    "preload": {
        "type": _names,
        "action": "extend",
        "default": [],
        "metavar": "MODULES",
        "help": "modules, separated by commas, to import once in the warm template, beside torch",
    },
    "no_preload": {"action": "store_true", "help": "start each worker as a fresh interpreter"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, settings in FLAGS.items():
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **settings)
    parser.add_argument("script", help="the Python script that every rank runs")
    parser.add_argument("script_args", nargs=argparse.REMAINDER, help="its arguments").required = False


def resolve(args: argparse.Namespace) -> Options:
    world_size = args.worker_num or args.local_worker_num or 1
    local = args.local_worker_num or world_size
    if local > world_size:
        raise UsageError(f"--local_worker_num={local} is above --worker_num={world_size}")
    if local < world_size:
        raise UsageError(
            f"--local_worker_num={local} is below --worker_num={world_size}, but a job runs on one host only"
        )
    if local > MAX_LOCAL_WORKERS:
        raise UsageError(f"--worker_num={local} is above the limit of {MAX_LOCAL_WORKERS} on a host")
    if args.preload and args.no_preload:
        raise UsageError("--preload and --no_preload contradict each other")
    for injection in args.inject:
        if injection.rank >= world_size:
            raise UsageError(f"--inject names rank {injection.rank}, but the last rank is {world_size - 1}")
    options = Options(
        script=args.script,
        script_args=tuple(args.script_args),
        world_size=world_size,
        address=_loopback_for(args.master_addr),
        port=args.master_port,
        log_dir=args.log_dir.expanduser().absolute(),
        max_restarts=args.max_restarts,
        injections=tuple(args.inject),
        preload=None if args.no_preload else tuple(args.preload),
        modes=modes_from(os.environ),
    )
    try:
        socket.create_server((options.address, options.port), family=options.family).close()
    except OSError as error:
        problem = os.strerror(error.errno or 0)
        endpoint = options.endpoint(options.port)
        raise UsageError(f"cannot listen on {endpoint}: {problem}; choose another --master_port") from None
    return options


def _loopback_for(master_addr: str) -> str:
    """A job on one host binds only loopback, whichever of the host's addresses was named."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(master_addr.strip("[]"), 0, type=socket.SOCK_STREAM))
        with socket.socket(family) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        raise UsageError(f"--master_addr={master_addr} is not an address of this host") from None
    host = str(address[0])
    return host if host == "::1" or host.startswith("127.") else "127.0.0.1"
