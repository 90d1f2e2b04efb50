"""What an executor is. It only runs tasks: order, prefetching and retries are `prefetch`'s job.

A *job* makes one batch. A *task* is one or more jobs, sent together to one *lane*, which is a worker's place.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

UNSENDABLE = "unsendable"  # The report of an outcome whose value could not leave its worker.


class Outcome(NamedTuple):
    """What came of one job. An error is a value here, so that it is raised in its turn."""

    value: Any = None
    error: BaseException | None = None
    report: Any = None  # For the caller's books: skipped samples, checkpoints and the like.


class Reply(NamedTuple):
    outcomes: list[Outcome]  # Of a lane's oldest unanswered jobs.
    seconds: float
    nbytes: int  # Of one outcome, roughly.


class Worker(Protocol):
    def start(self, lane: int, lanes: int) -> None:
        """Called once in each worker process or thread, before any task."""

    def run(self, jobs: Sequence[Any]) -> Iterator[Outcome]: ...

    def finish(self) -> None:
        """Called last in a worker process, which ends without collecting its objects."""


class WorkerDiedError(RuntimeError):
    """A worker process ended without answering."""


class Executor(Protocol):
    lanes: int

    def submit(self, lane: int, jobs: list[Any]) -> None:
        """Starts the lane's worker if there is none."""

    def receive(self, lane: int, timeout: float | None) -> Reply:
        """The lane's next reply. Raises TimeoutError, or WorkerDiedError, which drops the lane's jobs."""

    def forget(self) -> None:
        """Drop the unanswered jobs, and keep the workers."""

    def stop(self) -> None:
        """Drop the unanswered jobs, and end the workers."""


def size_of(value: Any) -> int:
    """Roughly the bytes of a batch. A long sequence is taken to be like its first item."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, int | float | np.generic | None):
        return 32
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and value.layout == torch.strided):
        return value.nbytes
    if isinstance(value, list | tuple):
        return len(value) * size_of(value[0]) if len(value) > 16 else sum(map(size_of, value))
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, io.BytesIO):
        return 1024 + (0 if value.closed else len(value.getvalue()))
    if hasattr(type(value), "getbands"):  # An image of Pillow's.
        return 4 * value.width * value.height
    return 1 << 16  # An object that we cannot see into may be a whole graph.
