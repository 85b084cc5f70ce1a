"""The addresses in messages are numeric, IPv4 or IPv6."""

import socket

# A proxy named in the environment is for the internet, not for the job's own traffic.
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0)]


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
