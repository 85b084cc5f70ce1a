"""Network addresses, which are numeric (IPv4 or IPv6) in all messages, and the options of gRPC channels."""

import socket

from rankguard.proto.constants import MAX_MESSAGE_BYTES

# Environment variables, through which a launcher also tells the controller that it starts.
METRICS_ADDR = "RANKGUARD_METRICS_ADDR"
METRICS_PORT = "RANKGUARD_METRICS_PORT"

STREAM_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.bdp_probe", 0),  # else a ping follows nearly each of our small messages, to size a window
]
CHANNEL_OPTIONS = [
    *STREAM_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # a proxy named in the environment is for the internet, not for the job's traffic
    ("grpc.use_local_subchannel_pool", 1),  # else a new channel inherits the last one's dead connection and back-off
]


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def endpoint_of(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
