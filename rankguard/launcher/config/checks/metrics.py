"""Where the controller serves its metrics."""

from rankguard.launcher.config.options import RendezvousOptions
from rankguard.launcher.config.sources.settings import Settings, ValueSource


def resolve_metrics(settings: Settings, rendezvous: RendezvousOptions | None = None) -> tuple[str, int] | None:
    """An address and a port. Only the host that comes to run the controller can tell whether they are free."""
    if not (port := settings["metrics_port"]):
        if settings.source("metrics_addr") is ValueSource.FLAG:
            raise settings.refusal("metrics_addr", "needs --metrics_port")
        return None
    # A variable may be meant for the controller as well.
    if rendezvous and rendezvous.external_controller and settings.source("metrics_port") is not ValueSource.ENVIRONMENT:
        settings.warnings.append(
            f"{settings.as_written('metrics_port')} has no effect; give it to `rankguard controller`"
        )
    return settings["metrics_addr"].strip("[]"), port
