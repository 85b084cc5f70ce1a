"""NCCL's settings and versions."""

import os

import torch

from rankguard.errors import UsageError
from rankguard.worker.frameworks.torch import private

# torch must neither kill the process nor act on a timeout by itself: the controller decides.
_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
_DEFAULTS = {
    # An abort in the middle of an NVLS collective has been seen to fault healthy GPUs.
    "NCCL_NVLS_ENABLE": "0",
    # For a debug dump, torch's watchdog would sleep a minute over each failed collective, and its monitor eight.
    # Freeing a group waits for both.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
_YES = ("1", "y", "yes", "t", "true")
# These turn torch's own handling of errors on again. It reads them in any case.
_REFUSED = {"TORCH_NCCL_DESYNC_DEBUG": _YES, "NCCL_DESYNC_DEBUG": _YES, "TORCH_DISTRIBUTED_DEBUG": ("detail",)}
_OLDEST = (2, 26, 2)
_CRASHING = ((2, 28, 3), (2, 28, 8))  # the first and the last such version


def default_backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


def device_type_in(backend: str) -> str | None:
    """The kind of device whose tensors go over NCCL with this setting, if any."""
    return next((device for device, name in private.backends_by_device(backend).items() if "nccl" in name), None)


def check_backend(backend: str) -> None:
    if "nccl-lazy" in backend:
        raise UsageError(
            "the backend nccl-lazy does not count its collectives, so the garbage of an aborted one could be "
            "committed; use nccl instead"
        )


def configure() -> None:
    """Before the first group."""
    for name, values in _REFUSED.items():
        if os.environ.get(name, "").lower() in values:
            raise UsageError(
                f"{name}={os.environ[name]} makes torch end the process on an NCCL error, so no rank would "
                "survive a fault; unset it"
            )
    os.environ.update(_DEFAULTS | dict(os.environ) | _SETTINGS)


def version_warning(version: tuple[int, ...]) -> str | None:
    if version[:3] >= _OLDEST and not _CRASHING[0] <= version[:3] <= _CRASHING[1]:
        return None
    return (
        f"NCCL {'.'.join(map(str, version))} may hang or crash when a recovery aborts it; "
        "use 2.26.2 or newer, but not 2.28.3 to 2.28.8"
    )
