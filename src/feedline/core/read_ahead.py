"""Reading ahead on threads."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")


def _start(pool: ThreadPoolExecutor, function: Callable[[Item], T], item: Item) -> Future[T]:
    """Run `function(item)` on the pool. A pool takes no work once the main thread has ended, and the call is then made
    here.
    """
    try:
        return pool.submit(function, item)
    except RuntimeError:
        pool.shutdown(wait=False)  # If it has only failed to start a thread, no later one must run this call again.
    done = Future[T]()
    try:
        done.set_result(function(item))
    except Exception as error:
        done.set_exception(error)
    return done


def _at_most_one(items: Iterator[T]) -> list[T]:
    return list(itertools.islice(items, 1))


class read_ahead(Iterator[T]):
    """Runs an iterator one step ahead, starting now. Its thread ends when it is used up or dropped."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items, self._pool = items, ThreadPoolExecutor(1, "feedline")
        self._coming = _start(self._pool, _at_most_one, items)

    def __next__(self) -> T:
        if not (found := self._coming.result()):
            self._pool.shutdown(wait=False)
            raise StopIteration
        self._coming = _start(self._pool, _at_most_one, self._items)
        return found[0]


def map_ahead(
    function: Callable[[Item], T],
    items: Iterable[Item],
    threads: int,
    weight: Callable[[Item], float] | None = None,
    queued: int = 0,
) -> Iterator[T]:
    """As `map`, on so many `threads`. It runs `threads + queued` items ahead, or fewer if their weights add up to 1."""
    if threads == 0:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, "feedline")
    running = deque[tuple[Future[T], float]]()
    load, is_finalizing = 0.0, sys.is_finalizing  # At exit, even `sys` may be gone before this generator is.
    try:
        for item in items:
            running.append((_start(pool, function, item), weight(item) if weight else 0))
            load += running[-1][1]
            while len(running) > threads + queued or (load > 1 and len(running) > 1):
                load -= running[0][1]
                yield running.popleft()[0].result()
        while running:
            yield running.popleft()[0].result()
    finally:
        if not is_finalizing():  # By then the threads have ended, and the modules that this needs are taken apart.
            pool.shutdown(wait=False, cancel_futures=True)
