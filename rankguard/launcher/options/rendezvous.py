"""Where the job's processes meet, and how long they wait for each other."""

import os
import socket
import uuid
from dataclasses import dataclass

from rankguard.launcher.options.settings import Settings
from rankguard.proto.addresses import family_of


@dataclass(frozen=True)
class Rendezvous:
    address: str  # on loopback
    named_address: str  # what --master_addr resolved to
    controller_port: int  # 0 for any free one
    store_port: int  # of a script that forms its own group; 0 for any free one
    run_id: str
    arrival_seconds: float  # negative for ever

    def endpoint(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"

    def claim_port(self, port: int = 0) -> int:
        """Returns a port that was free just now. Raises OSError if the one asked for is not."""
        with socket.create_server((self.address, port), family=family_of(self.address)) as probe:
            return int(probe.getsockname()[1])


def resolve_rendezvous(settings: Settings, uses_api: bool, dry: bool) -> Rendezvous:
    settings.choose_between(("master_addr", "master_port"), ("rdzv_endpoint",))
    settings.choose_between(("cluster_time_out",), ("rdzv_conf",))
    host_option, port_option = "master_addr", "master_port"
    host, port, run_id = settings["master_addr"], settings["master_port"] or 0, settings["rdzv_id"]
    if settings["rdzv_endpoint"]:
        host_option = port_option = "rdzv_endpoint"
        host, port = settings["rdzv_endpoint"]
    if dry or (settings["standalone"] and settings.source("standalone") >= settings.source(host_option, port_option)):
        host, port, run_id = "127.0.0.1", 0, None
    named = address = _own_address(settings, host_option, host)
    if settings["local_addr"] and not dry:
        address = _own_address(settings, "local_addr", settings["local_addr"])
    # One port cannot serve both. A script that forms its own group may have the number written in it.
    for_store = not uses_api and (settings["rdzv_backend"] == "static" or port_option == "master_port")
    wait = settings["rdzv_conf"] if not settings.source("cluster_time_out") else None
    rendezvous = Rendezvous(
        address=address if address == "::1" or address.startswith("127.") else "127.0.0.1",
        named_address=named,
        controller_port=0 if for_store else port,
        store_port=port if for_store else 0,
        run_id=run_id or str(uuid.uuid4()),
        arrival_seconds=settings["cluster_time_out"] if wait is None else wait,
    )
    try:
        rendezvous.claim_port(port)
    except OSError as error:
        problem = f"{rendezvous.endpoint(port)}: {os.strerror(error.errno or 0)}"
        raise settings.refusal(port_option, f"cannot be used: {problem}; choose another --{port_option}") from None
    return rendezvous


def _own_address(settings: Settings, option: str, host: str) -> str:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM))
        with socket.socket(family) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        raise settings.refusal(option, "is not an address of this host") from None
    return str(address[0])
