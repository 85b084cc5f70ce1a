"""How a JAX worker is set up: whether it survives a fault, which devices it takes, and where compiled code is kept."""

import contextlib
import importlib.util
import os
from importlib.metadata import entry_points
from pathlib import Path

import jax

from rankguard.errors import UsageError

RECOVERY_VARIABLE = "RANKGUARD_JAX_RECOVERY"


def wants_to_rejoin() -> bool:
    choice = os.environ.get(RECOVERY_VARIABLE, "").strip()
    if choice not in ("", "in_place", "replace"):
        raise UsageError(f"{RECOVERY_VARIABLE} must be in_place or replace, not {choice!r}")
    return choice == "in_place" if choice else not has_accelerator()


def has_accelerator() -> bool:
    """Without starting a backend."""
    if platforms := jax.config.values["jax_platforms"]:
        return bool(platforms != "cpu")
    return bool(entry_points(group="jax_plugins")) or any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def own_devices() -> list[int] | None:
    """A host's only rank has all of its accelerators."""
    if listed := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return list(map(int, listed.split(",")))
    return [int(os.environ.get("LOCAL_RANK", "0"))] if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1 else None


def hide_other_devices() -> None:
    """As `jax.distributed.initialize` does."""
    if devices := own_devices():
        for option in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
            jax.config.update(option, ",".join(map(str, devices)))


def partition_index() -> int | None:
    """From the variables that `jax.distributed.initialize` reads."""
    for name in ("JAX_PARTITION_INDEX", "JAX_SLICE_INDEX"):
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal():
                raise UsageError(f"{name} must be a whole number, not {text!r}")
            return int(text)
    return None


def use_a_cache(log_folder: str) -> None:
    """Each generation compiles anew, and without one that takes most of a recovery."""
    if log_folder and not jax.config.values["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError):
            folder = Path(log_folder, "jax_cache")
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.stat().st_uid == os.getuid():  # what it holds is run
                jax.config.update("jax_compilation_cache_dir", str(folder))
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
