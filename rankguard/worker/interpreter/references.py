"""Makes an iterator that holds another, as `zip` or a generator does, hold a third in its place."""

import gc
import inspect
from collections.abc import Iterator

from rankguard.worker.interpreter import private
from rankguard.worker.interpreter.frames import write_variables


def replace_in(holder: object, old: object, new: object) -> None:
    """Anything else is left as it is. `zip` and `map` keep their iterators in a tuple."""
    if not any(held is old for held in gc.get_referents(holder)):
        return
    if inspect.isgenerator(holder) and (frame := holder.gi_frame):
        write_variables(frame, {name: new for name, value in frame.f_locals.items() if value is old})
    elif type(holder) is tuple or (
        isinstance(holder, Iterator) and type(holder).__module__ in ("builtins", "itertools")
    ):
        private.replace_field(holder, old, new)
