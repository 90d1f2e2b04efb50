"""What an executor is. It only runs tasks: order, prefetching and retries are `prefetch`'s job.

A *job* makes one batch. A *task* is one or more jobs that are sent together to one worker. Workers are numbered from 0,
and one that replaces a dead worker takes over its number. Every executor is generic in the type of its jobs (`J`), of
the values that they make (`V`), and of the reports that come back beside those values (`R`).
"""

from __future__ import annotations

import enum
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from feedline.core.deferred import is_pil_image

J = TypeVar("J")
V = TypeVar("V")
R = TypeVar("R")
J_contra = TypeVar("J_contra", contravariant=True)
V_co = TypeVar("V_co", covariant=True)
R_co = TypeVar("R_co", covariant=True)


class Unsendable(enum.Enum):
    """Stands in for the report of an outcome that could not be pickled, and so could not leave its worker."""

    REPORT = enum.auto()


UNSENDABLE: Final = Unsendable.REPORT


class Outcome(NamedTuple, Generic[V_co, R_co]):
    """What came of one job. An error is returned here and not raised, so that the caller can raise it in its turn."""

    value: V_co | None = None
    error: BaseException | None = None
    report: R_co | Unsendable | None = None  # What else the caller must know, such as which samples were skipped.


class Reply(NamedTuple, Generic[V_co, R_co]):
    """The outcomes of a worker's oldest unanswered jobs, the seconds that they took, and the rough size of one."""

    outcomes: Sequence[Outcome[V_co, R_co]]
    seconds: float
    nbytes: int


class Worker(Protocol[J_contra, V_co, R_co]):
    """The code that runs jobs. Threads share one such object, and each process has its own copy."""

    def start(self, worker_id: int, num_workers: int, /) -> None:
        """Called once in each worker process or thread, before any task."""

    def run(self, jobs: Sequence[J_contra], /) -> Iterator[Outcome[V_co, R_co]]:
        """One outcome for each job, in order."""

    def finish(self) -> None:
        """Called last in a worker process, which ends without collecting its objects."""


class WorkerDiedError(RuntimeError):
    """A worker process ended without answering."""


class Executor(Protocol[J_contra, V_co, R_co]):
    """A set of workers. Each answers its tasks in the order in which they were submitted."""

    num_workers: int

    def submit(self, worker_id: int, jobs: Sequence[J_contra]) -> None:
        """Send a task to a worker, which is started first if it is not running."""

    def receive(self, worker_id: int, timeout: float | None) -> Reply[V_co, R_co]:
        """The worker's next reply. Raises TimeoutError, or WorkerDiedError, which drops the worker's jobs."""

    def forget(self) -> None:
        """Drop the unanswered jobs, and keep the workers."""

    def stop(self) -> None:
        """Drop the unanswered jobs, and end the workers."""


def size_of(value: object) -> int:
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
    if is_pil_image(value):
        return 4 * value.width * value.height
    return 1 << 16  # An object that we cannot see into may be a whole graph.
