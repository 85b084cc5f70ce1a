"""Where the controller serves its metrics."""

from rankguard.launcher.config.rendezvous import Rendezvous
from rankguard.launcher.config.settings import Settings, Source


def resolve_metrics(settings: Settings, rendezvous: Rendezvous | None = None) -> tuple[str, int] | None:
    """An address and a port. Only the host that comes to run the controller can tell whether they are free."""
    if not (port := settings["metrics_port"]):
        if settings.source("metrics_addr") is Source.FLAG:
            raise settings.refusal("metrics_addr", "needs --metrics_port")
        return None
    # A variable may be meant for the controller as well.
    if rendezvous and rendezvous.apart and settings.source("metrics_port") is not Source.ENVIRONMENT:
        settings.warnings.append(f"{settings.said('metrics_port')} has no effect; give it to `rankguard controller`")
    return settings["metrics_addr"].strip("[]"), port
