"""JAX behind the worker's framework interface."""

from collections.abc import Mapping

from rankguard.errors import UsageError
from rankguard.worker.frameworks.inspection import Inspector
from rankguard.worker.frameworks.interface import Objects, ProcessGroups
from rankguard.worker.frameworks.jax.group import JaxGroup
from rankguard.worker.frameworks.jax.inspection import JaxInspector
from rankguard.worker.frameworks.jax.objects import JaxObjects
from rankguard.worker.local_state.rng import Rng, RngSet, standard_generator


class JaxAdapter:
    name = "jax"

    def __init__(self, backend: str | None) -> None:
        if backend is not None:
            raise UsageError("backend= is for torch; JAX takes its platform from JAX_PLATFORMS")
        group = JaxGroup()
        self.group: ProcessGroups = group
        self._client_handle = group.client_handle

    def enter(self) -> Objects:
        return JaxObjects(lambda: self._client_handle.was_used)

    def inspector(self, objects: JaxObjects) -> Inspector:
        return JaxInspector(objects)

    def global_generators(self) -> dict[str, Rng]:
        return {}

    def generator(self, value: object) -> Rng | None:
        return standard_generator(value)

    def iterators(self, generators: RngSet) -> None:
        return None

    def resumable(self, loader: object, key: str, generators: RngSet, named: Mapping[str, object]) -> None:
        return None
