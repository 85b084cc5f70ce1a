"""What on_train_batch_end() needs of a step. That hook is a stage of its own, which a replacement may have to run.

Keeping a batch costs a copy of it in each step, so only what some hook's code reads is kept.
"""

import dis
import inspect
from types import CodeType, SimpleNamespace
from typing import Any

_HOOK = "on_train_batch_end"


class LastBatch:
    def __init__(self, module: Any, callbacks: list[Any]) -> None:
        self.kept = SimpleNamespace(outputs=None, batch=None, batch_size=None)  # found state
        hooks = [(module, 1), *((callback, 3) for callback in callbacks)]  # with the place of the argument `outputs`
        codes = [(_code_of(getattr(owner, _HOOK)), place) for owner, place in hooks]
        self._keeps_outputs = any(_reads_argument(code, place) for code, place in codes)
        self._keeps_batch = any(_reads_argument(code, place + 1) for code, place in codes)

    def note(self, outputs: object, batch: object, batch_size: int | None) -> None:
        """Before the vote, since they are the rank's own."""
        kept = self.kept
        kept.outputs = outputs if self._keeps_outputs else None
        kept.batch = batch if self._keeps_batch else None
        kept.batch_size = batch_size

    def take(self) -> tuple[object, object, int | None]:
        kept = self.kept
        taken = (kept.outputs, kept.batch, kept.batch_size)
        kept.outputs = None
        kept.batch = None
        return taken


def _code_of(hook: Any) -> CodeType | None:
    """None for a hook that is no method, and may read anything."""
    return getattr(inspect.unwrap(hook), "__code__", None) if inspect.ismethod(hook) else None


def _reads_argument(code: CodeType | None, place: int) -> bool:
    if code is None:
        return True
    if place < code.co_argcount:
        names = {code.co_varnames[place]}
    else:  # it is among *args
        names = {code.co_varnames[code.co_argcount + code.co_kwonlyargcount]}
    loads = (instruction.argval for instruction in dis.get_instructions(code) if "LOAD_FAST" in instruction.opname)
    loaded = {name for argval in loads for name in (argval if isinstance(argval, tuple) else [argval])}
    return not names.isdisjoint([*loaded, *code.co_cellvars])
