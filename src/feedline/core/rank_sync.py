"""Small agreements among the ranks, on a gloo group of their own, apart from the training's collectives."""

from __future__ import annotations

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


class RankSync:
    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = None if timeout is None else timedelta(seconds=timeout)

    def __getstate__(self) -> dict[str, Any]:
        return {"_timeout": self._timeout}

    @functools.cached_property
    def group(self) -> Any:
        return dist.new_group(backend="gloo", timeout=self._timeout)

    def all(self, flag: bool) -> bool:
        vote = torch.tensor(int(flag), device="cpu")
        dist.all_reduce(vote, dist.ReduceOp.MIN, self.group)
        return bool(vote)
