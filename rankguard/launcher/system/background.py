"""Runs blocking work off the event loop, and waits for changes of shared state."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_background(work: Callable[[], T]) -> T:
    """In a thread that the agent's exit does not wait for: a write may be cut at any point."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="rankguard-background", daemon=True).start()
    return await asyncio.wrap_future(future)


class Changes:
    """Lets coroutines wait for a condition on state that others change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()

    async def within(self, seconds: float, condition: Callable[[], object]) -> bool:
        """Says whether the condition has come to hold in that time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.until(condition)
                return True
        return False
