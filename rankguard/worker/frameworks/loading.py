"""Chooses a framework's adapter by name. Only the chosen framework is imported."""

import contextlib
from collections.abc import Iterator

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
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise UsageError(f"{FRAMEWORKS[name]} is not installed; install rankguard with its [{name}] extra") from None
