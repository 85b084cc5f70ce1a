"""Where the job's processes meet, and how long they wait for each other."""

import ipaddress
import os
import socket
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rankguard.errors import UsageError
from rankguard.launcher.config import values
from rankguard.launcher.config.layout import Layout
from rankguard.launcher.config.settings import Settings
from rankguard.proto.addresses import endpoint_of, family_of
from rankguard.proto.security.tls import Tls

_MSRUN_PORT, _STATIC_PORT, _C10D_PORT = 8118, 29500, 29400
_LEAST_HOST_SECONDS = 1.0


@dataclass(frozen=True)
class Rendezvous:
    host: str  # the controller's, as --tls_cert must name it
    controller_port: int  # 0 for any free one
    port_option: str
    run_id: str
    arrival_seconds: float  # negative for ever
    host_seconds: float
    tls: Tls
    address: str = ""  # this host's; if empty, the one that reaches the controller
    named_address: str = ""  # for a log's name, if that is another
    store_port: int = 0  # of a script that forms its own group; 0 for any free one
    spares: int = 0
    encrypts_state: bool = False
    spread: bool = False  # the job is open to other hosts
    apart: bool = False  # `rankguard controller` serves it


def resolve_rendezvous(
    settings: Settings, layout: Layout, uses_api: bool, environment: Mapping[str, str]
) -> Rendezvous:
    settings.choose_between(("master_addr", "master_port"), ("rdzv_endpoint",))
    settings.choose_between(("cluster_time_out",), ("rdzv_conf",))
    host_option, port_option, dry = "master_addr", "master_port", layout.sim_level is not None
    host, port, run_id = settings["master_addr"], settings["master_port"] or 0, settings["rdzv_id"]
    if host and host.count(":") == 1:
        raise settings.refusal("master_addr", "takes a host alone; the port goes in --master_port")
    if settings["rdzv_endpoint"]:
        host_option = port_option = "rdzv_endpoint"
        host, port = settings["rdzv_endpoint"]
    standalone = settings["standalone"] and settings.source("standalone") >= settings.source(host_option, port_option)
    if dry or standalone:
        host, port, run_id = "127.0.0.1", 0, None
    if settings["host_timeout"] < _LEAST_HOST_SECONDS:
        raise settings.refusal("host_timeout", f"is below {_LEAST_HOST_SECONDS:g} s")
    wait = settings["rdzv_conf"] if not settings.source("cluster_time_out") else None
    rendezvous = Rendezvous(
        host=host.strip("[]"),
        controller_port=port,
        port_option=port_option,
        run_id=run_id or str(uuid.uuid4()),
        arrival_seconds=settings["cluster_time_out"] if wait is None else wait,
        host_seconds=settings["host_timeout"],
        tls=Tls() if dry else Tls.checked(settings["tls_cert"], settings["tls_key"], settings["tls_ca"]),
        encrypts_state=bool(settings["encrypt_state"]),
        address=_checked_address(settings, "local_addr", settings["local_addr"])
        if settings["local_addr"] and not dry
        else "",
    )
    several = not dry and (layout.local_size < layout.world_size or settings["spares"] > 0)
    if several and standalone:
        raise settings.refusal("standalone", "contradicts a job on several hosts")
    apart = None if dry or standalone else settings["controller"] or controller_from(environment)
    if not (several or apart):
        return _on_one_host(settings, rendezvous, host_option, uses_api)
    rendezvous = replace(rendezvous, run_id=run_id or "none", spares=settings["spares"], spread=True)
    if apart:
        host, port = apart
        return replace(
            rendezvous, host=host.strip("[]"), controller_port=port or _MSRUN_PORT, port_option="controller", apart=True
        )
    if is_loopback(own_address(rendezvous.host) or "") and not (is_loopback(rendezvous.host) or host == "localhost"):
        settings.warnings.append(
            f"{settings.said(host_option)} is a loopback address on this host, so no other host can reach the "
            "controller; give its IP address instead"
        )
    return replace(rendezvous, controller_port=port or _default_port(settings))


def controller_from(environment: Mapping[str, str]) -> tuple[str, int] | None:
    """MindSpore's two variables."""
    host, port = (environment.get(name, "").strip() for name in ("MS_TFT_IP", "MS_TFT_PORT"))
    if not (host or port):
        return None
    if not (host and port):
        raise UsageError("MS_TFT_IP and MS_TFT_PORT must be set together")
    try:
        return values.endpoint(f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}")
    except ValueError:
        raise UsageError(f"MS_TFT_IP={host} and MS_TFT_PORT={port} are not a host and a port") from None


def own_address(host: str) -> str | None:
    """What the name resolves to, if that is an address of this host."""
    try:
        process_tree, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM))
        with socket.socket(process_tree) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return None
    return str(address[0])


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _default_port(settings: Settings) -> int:
    if settings["rdzv_backend"] == "c10d":
        return _C10D_PORT
    return _STATIC_PORT if settings.source("nnodes", "nproc_per_node") else _MSRUN_PORT


def _on_one_host(settings: Settings, rendezvous: Rendezvous, host_option: str, uses_api: bool) -> Rendezvous:
    named, port, port_option = (
        _checked_address(settings, host_option, rendezvous.host),
        rendezvous.controller_port,
        rendezvous.port_option,
    )
    address = wanted if is_loopback(wanted := rendezvous.address or named) else "127.0.0.1"
    try:
        socket.create_server((address, port), family=family_of(address)).close()
    except OSError as error:
        problem = f"{endpoint_of(address, port)}: {os.strerror(error.errno or 0)}"
        raise settings.refusal(port_option, f"cannot be used: {problem}; choose another --{port_option}") from None
    # One port cannot serve both. A script that forms its own group may have the number written in it.
    for_store = not uses_api and (settings["rdzv_backend"] == "static" or port_option == "master_port")
    ports = (0, port) if for_store else (port, 0)
    return replace(rendezvous, address=address, named_address=named, controller_port=ports[0], store_port=ports[1])


def _checked_address(settings: Settings, option: str, host: str) -> str:
    if (address := own_address(host)) is None:
        raise settings.refusal(option, "is not an address of this host")
    return address
