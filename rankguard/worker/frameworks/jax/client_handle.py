"""What libraries get as JAX's coordination client. It outlives a generation, and shows when they use it."""

from collections.abc import Callable
from typing import Any


class ClientHandle:
    def __init__(self, before_use: Callable[[str], None]) -> None:
        self.client: Any = None  # the newest generation's
        self.was_used = False  # since the function was entered
        self._before_use = before_use

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.client, name)
        if not name.startswith("_"):
            self.was_used = True
            self._before_use(name)
        return attribute
