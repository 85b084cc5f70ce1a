"""Which variables are watched: those that live across the steps of the running loop, and what the job was given."""

from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

from rankguard.worker.discovery.script.scope import (
    Scope,
    frame_prefixes,
    has_variables,
    is_watched_cell,
    live_variables,
)
from rankguard.worker.discovery.values.coverage import PROTECTED
from rankguard.worker.discovery.values.paths import split_path
from rankguard.worker.discovery.values.variables import FrameVariables, Variables

GIVEN = "job:"  # opens the paths of the loop's loader, of job.every() functions, and of communication hooks' states


class Roots:
    def __init__(self, script_frames: Callable[[], list[FrameType]]) -> None:
        self.protected = Variables(PROTECTED, {})
        self.given = Variables(GIVEN, {})
        self.frames: dict[str, FrameVariables] = {}  # by prefix, outermost first
        self._script_frames = script_frames

    def stack(self) -> list[FrameType]:
        return [frame for frame in self._script_frames() if has_variables(frame)]

    def enter(self, frames: list[FrameType], scope: Scope, changed: Iterable[str]) -> None:
        """`changed` are the paths that have entries. Their variables stay watched, since a callee may have them too."""
        changed_variables = set(map(split_path, changed))
        before = self.frames
        self.frames = {}
        for prefix, frame in zip(frame_prefixes(frames), frames, strict=True):
            variables = before.get(prefix)
            if not variables or variables.code is not frame.f_code:
                variables = FrameVariables(prefix, frame.f_code)
            variables.frame = frame
            variables.assignable = None
            names = set(live_variables(frame, list(self.frames.values())))
            for name, value in variables.values.items():
                if (prefix, name) in changed_variables and name not in scope.in_loop.assigned:
                    names.update([name] if variables.get(name) is value else [])
            # An object's entries are under the first variable that has it, which had best go on having it.
            variables.names = sorted(names, key=lambda name: (name in scope.in_loop.assigned, name))
            self.frames[prefix] = variables

    def leave(self) -> None:
        for variables in self.frames.values():
            variables.frame = None

    def on_stack(self) -> dict[str, Variables]:
        """All variables of the script's frames, wherever those stand."""
        frames = self.stack()
        found: dict[str, Variables] = {}
        for prefix, frame in zip(frame_prefixes(frames), frames, strict=True):
            variables = FrameVariables(prefix, frame.f_code)
            variables.frame = frame
            found[prefix] = variables
        return found

    def is_shadowed(self, function: Any, name: str) -> bool:
        code = getattr(function, "__code__", None)
        return code is not None and name in code.co_freevars and is_watched_cell(code, name, self.frames.values())


def set_values(variables: Variables, values: Mapping[str, object]) -> None:
    variables.values = dict(values)
    variables.names = list(values)
