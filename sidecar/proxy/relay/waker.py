"""Breaks off a wait from outside."""

import asyncio
from typing import Any


class Waker:
    """Inside `with waker:`, `wake()` ends the block early and without an error. It costs far less than a time-out."""

    __slots__ = ("_loop", "_task", "_woken")

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = loop or asyncio.get_running_loop()  # Finding it takes a system call.
        self._task: asyncio.Task[Any] | None = None
        self._woken = False

    def __enter__(self) -> None:
        self._task = asyncio.current_task(self._loop)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        task, woken, self._task, self._woken = self._task, self._woken, None, False
        return woken and task is not None and task.uncancel() == 0 and kind is asyncio.CancelledError

    def wake(self) -> None:
        if self._task is not None and not self._woken:
            self._woken = True
            self._task.cancel()
