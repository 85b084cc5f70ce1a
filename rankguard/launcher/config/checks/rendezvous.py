"""Where the job's processes meet, and how long they wait for each other."""

import os
import socket
import uuid
from collections.abc import Mapping
from dataclasses import replace

from rankguard.launcher.config.options import Layout, RendezvousOptions
from rankguard.launcher.config.sources.controller_variables import controller_from
from rankguard.launcher.config.sources.settings import Settings
from rankguard.launcher.system.network import is_loopback, own_address
from rankguard.proto.addresses import endpoint_of, family_of
from rankguard.proto.security.tls import Tls

_MSRUN_PORT = 8118
_STATIC_PORT = 29500
_C10D_PORT = 29400
_MIN_HOST_SECONDS = 1.0


def resolve_rendezvous(
    settings: Settings, layout: Layout, uses_api: bool, environment: Mapping[str, str]
) -> RendezvousOptions:
    settings.choose_between(("master_addr", "master_port"), ("rdzv_endpoint",))
    settings.choose_between(("cluster_time_out",), ("rdzv_conf",))
    host_option = "master_addr"
    port_option = "master_port"
    dry = layout.is_dry_run
    host = settings["master_addr"]
    port = settings["master_port"] or 0
    run_id = settings["rdzv_id"]
    if host and host.count(":") == 1:
        raise settings.refusal("master_addr", "takes a host alone; the port goes in --master_port")
    if settings["rdzv_endpoint"]:
        host_option = "rdzv_endpoint"
        port_option = "rdzv_endpoint"
        host, port = settings["rdzv_endpoint"]
    standalone = settings["standalone"] and settings.source("standalone") >= settings.source(host_option, port_option)
    if dry or standalone:
        host = "127.0.0.1"
        port = 0
        run_id = None
    if settings["host_timeout"] < _MIN_HOST_SECONDS:
        raise settings.refusal("host_timeout", f"is below {_MIN_HOST_SECONDS:g} s")
    wait = settings["rdzv_conf"] if not settings.source("cluster_time_out") else None
    tls = Tls() if dry else Tls.checked(settings["tls_cert"], settings["tls_key"], settings["tls_ca"])
    address = ""
    if settings["local_addr"] and not dry:
        address = _checked_address(settings, "local_addr", settings["local_addr"])
    rendezvous = RendezvousOptions(
        host=host.strip("[]"),
        controller_port=port,
        port_option=port_option,
        run_id=run_id or str(uuid.uuid4()),
        arrival_seconds=settings["cluster_time_out"] if wait is None else wait,
        host_seconds=settings["host_timeout"],
        tls=tls,
        encrypts_state=bool(settings["encrypt_state"]),
        address=address,
    )
    multi_host = not dry and (layout.local_size < layout.world_size or settings["spares"] > 0)
    if multi_host and standalone:
        raise settings.refusal("standalone", "contradicts a job on several hosts")
    external_controller = None if dry or standalone else settings["controller"] or controller_from(environment)
    if not (multi_host or external_controller):
        return _on_one_host(settings, rendezvous, host_option, uses_api)
    rendezvous = replace(rendezvous, run_id=run_id or "none", spares=settings["spares"], multi_host=True)
    if external_controller:
        host, port = external_controller
        return replace(
            rendezvous,
            host=host.strip("[]"),
            controller_port=port or _MSRUN_PORT,
            port_option="controller",
            external_controller=True,
        )
    if is_loopback(own_address(rendezvous.host) or "") and not (is_loopback(rendezvous.host) or host == "localhost"):
        settings.warnings.append(
            f"{settings.as_written(host_option)} is a loopback address on this host, so no other host can reach the "
            "controller; give its IP address instead"
        )
    return replace(rendezvous, controller_port=port or _default_port(settings))


def _default_port(settings: Settings) -> int:
    if settings["rdzv_backend"] == "c10d":
        return _C10D_PORT
    return _STATIC_PORT if settings.source("nnodes", "nproc_per_node") else _MSRUN_PORT


def _on_one_host(
    settings: Settings, rendezvous: RendezvousOptions, host_option: str, uses_api: bool
) -> RendezvousOptions:
    named = _checked_address(settings, host_option, rendezvous.host)
    port = rendezvous.controller_port
    port_option = rendezvous.port_option
    wanted = rendezvous.address or named
    address = wanted if is_loopback(wanted) else "127.0.0.1"
    try:
        socket.create_server((address, port), family=family_of(address)).close()
    except OSError as error:
        problem = f"{endpoint_of(address, port)}: {os.strerror(error.errno or 0)}"
        raise settings.refusal(port_option, f"cannot be used: {problem}; choose another --{port_option}") from None
    # One port cannot serve both. A script that forms its own group may have the number written in it.
    for_store = not uses_api and (settings["rdzv_backend"] == "static" or port_option == "master_port")
    rendezvous = replace(rendezvous, address=address, named_address=named)
    return replace(rendezvous, controller_port=0, store_port=port) if for_store else rendezvous


def _checked_address(settings: Settings, option: str, host: str) -> str:
    if (address := own_address(host)) is None:
        raise settings.refusal(option, "is not an address of this host")
    return address
