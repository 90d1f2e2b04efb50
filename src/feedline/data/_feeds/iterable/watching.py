"""Finding out whether a dataset knows which worker it is in. One that does not would come once from each."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import FunctionType
from typing import ClassVar

from torch.utils.data import get_worker_info

from feedline.core.torch_private import WorkerInfo
from feedline.core.user_code.functions import is_library, names_in
from feedline.core.user_code.reachable import reachable

_IDENTIFYING = frozenset({"id", "num_workers", "seed", "__dict__"})
_OTHER_WAYS = frozenset({"current_process", "getpid"})


class WatchedInfo(WorkerInfo):
    asked: ClassVar[set[str]] = set()  # The fields that have been read. A process is one worker.

    def __getattribute__(self, name: str) -> object:
        if name in _IDENTIFYING:
            WatchedInfo.asked.add(name)
        return super().__getattribute__(name)


def set_worker_count(count: int) -> None:
    """Change what this worker's dataset is told from now on."""
    object.__setattr__(get_worker_info(), "num_workers", count)


def may_ask_the_process(dataset: object) -> bool:
    """Whether its code names a way to tell workers apart that we cannot watch."""
    functions = (value for value in reachable(dataset) if isinstance(value, FunctionType) and not is_library(value))
    return any(_OTHER_WAYS.intersection(names_in(function.__code__)) for function in functions)


def changes(dataset: object, call: Callable[[], None]) -> bool:
    """Make the call, and say whether it has changed anything that the dataset can be seen to read."""
    before, environment = reachable(dataset), dict(os.environ)
    call()
    return list(map(id, reachable(dataset))) != list(map(id, before)) or environment != dict(os.environ)
