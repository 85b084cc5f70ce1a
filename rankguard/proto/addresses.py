"""The addresses in messages are numeric, IPv4 or IPv6."""

import socket


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
