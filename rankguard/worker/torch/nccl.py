"""NCCL's settings, its abort, and its errors, which it raises to nobody."""

import contextlib
import os
import threading

from rankguard.errors import UsageError
from rankguard.worker.torch import private

# torch must neither kill the process nor act on a timeout by itself: the controller decides.
_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
# An abort in the middle of an NVLS collective has been seen to fault healthy GPUs.
_DEFAULTS = {"NCCL_NVLS_ENABLE": "0"}


def configure() -> None:
    """Before the first group."""
    if os.environ.get("TORCH_NCCL_DESYNC_DEBUG") == "1" or os.environ.get("TORCH_DISTRIBUTED_DEBUG") == "DETAIL":
        raise UsageError(
            "TORCH_NCCL_DESYNC_DEBUG=1 and TORCH_DISTRIBUTED_DEBUG=DETAIL make torch end the process on an NCCL "
            "error, so no rank would survive a fault; unset them"
        )
    os.environ.update(_DEFAULTS | dict(os.environ) | _SETTINGS)


def start_abort() -> threading.Thread:
    """In a thread of its own: the abort may wait for other ranks, or hang, and the side thread must not."""

    def abort() -> None:
        # If it fails, the main thread stays stuck, and this process is replaced without blame.
        with contextlib.suppress(Exception):
            private.abort_nccl_groups()

    thread = threading.Thread(target=abort, name="rankguard-nccl-abort", daemon=True)
    thread.start()
    return thread
