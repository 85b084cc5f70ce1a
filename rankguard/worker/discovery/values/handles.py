"""A progress bar, a file or a collective's handle that a step makes does not come back, yet later steps call it."""

from typing import Self


class MissingHandle:
    """Stands in its place until a step opens another. It takes any call, does nothing, and is false."""

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: object, **keywords: object) -> Self:
        return self

    def __bool__(self) -> bool:
        return False


class EndedCollective:
    """Stands in for the handle of a collective that had ended. Its result has come back with the tensors."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def needs_stand_in(value: object, is_tested: bool) -> bool:
    """A script that tests for None opens another by itself, but it may test a bar only to close the last one."""
    cls = type(value)
    is_progress_bar = hasattr(cls, "set_postfix")
    is_output = hasattr(cls, "close") and hasattr(cls, "flush")
    return is_progress_bar or (is_output and not is_tested)
