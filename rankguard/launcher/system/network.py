"""Which addresses are this host's own."""

import ipaddress
import socket


def own_address(host: str) -> str | None:
    """What the name resolves to, if that is an address of this host."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM))
        with socket.socket(family) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return None
    return str(address[0])


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
