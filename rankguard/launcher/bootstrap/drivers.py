"""Whether this process has started an accelerator's driver, which no fork of it could use."""

import contextlib
import ctypes
import os
from pathlib import Path

# Of AMD's GPUs, TPUs, and Ascend. NVIDIA's files prove nothing, since NVML opens them too and does no harm.
_DEVICES = ("/dev/kfd", "/dev/accel", "/dev/vfio/", "/dev/davinci")
_CUDA_SUCCESS = 0


def started_driver() -> str:
    """Its name, or nothing."""
    if _cuda_is_initialized():
        return "the CUDA driver"
    return next((f"the driver of {file}" for file in sorted(open_files()) if file.startswith(_DEVICES)), "")


def open_files() -> set[str]:
    files = set()
    for fd in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):  # that of the listing itself
            files.add(str(fd.readlink()))
    return files


def _cuda_is_initialized() -> bool:
    """Until cuInit() has been called, the driver answers with an error, and stays as it is."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS)
