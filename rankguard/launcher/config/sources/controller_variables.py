"""MS_TFT_IP and MS_TFT_PORT, MindSpore's variables for the controller's address."""

from collections.abc import Mapping

from rankguard.errors import UsageError
from rankguard.launcher.config import values


def controller_from(environment: Mapping[str, str]) -> tuple[str, int] | None:
    host, port = (environment.get(name, "").strip() for name in ("MS_TFT_IP", "MS_TFT_PORT"))
    if not (host or port):
        return None
    if not (host and port):
        raise UsageError("MS_TFT_IP and MS_TFT_PORT must be set together")
    try:
        return values.endpoint(f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}")
    except ValueError:
        raise UsageError(f"MS_TFT_IP={host} and MS_TFT_PORT={port} are not a host and a port") from None
