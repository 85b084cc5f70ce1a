"""Chooses a framework's adapter by name. Only the chosen framework is imported."""

import contextlib
import sys
from collections.abc import Iterator

from rankguard.common import torch_versions
from rankguard.errors import UsageError
from rankguard.worker.frameworks.interface import FRAMEWORKS, Framework, HostArrayCodec


def host_arrays(name: str) -> HostArrayCodec:
    """For reading a checkpoint with no job."""
    with _needing(name):
        if name == "numpy":
            from rankguard.worker.frameworks.no_framework import NumpyCodec

            return NumpyCodec()
        if name == "jax":
            from rankguard.worker.frameworks.jax.arrays import JaxHostCodec

            return JaxHostCodec()
        from rankguard.worker.frameworks.torch.state.tensors import host_tensors
    return host_tensors()


def load_framework(name: str, backend: str | None) -> Framework:
    with _needing(name):
        if name == "numpy":
            from rankguard.worker.frameworks.no_framework import NoFramework

            return NoFramework(backend)
        if name == "jax":
            from rankguard.worker.frameworks.jax.adapter import JaxAdapter

            return JaxAdapter(backend)
        from rankguard.worker.frameworks.torch.adapter import TorchAdapter
    return TorchAdapter(backend)


@contextlib.contextmanager
def _needing(name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            advice = f"install rankguard with its [{name}] extra"
            raise UsageError(f"{FRAMEWORKS[name]} is not installed; {advice}") from None
        if name == "torch" and "torch" in sys.modules:
            error.add_note(torch_versions.missing_api())
        raise
