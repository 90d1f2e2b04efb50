"""Running users' coroutines from plain code."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """A process keeps one loop, since clients and semaphores are bound to the loop that first used them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="asyncio", daemon=True).start()
    return loop


def start(coroutine: Coroutine[object, None, T]) -> Future[T]:
    """Run a coroutine on this process's background loop."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop(os.getpid()))
