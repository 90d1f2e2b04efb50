"""Small agreements among the ranks, on a gloo group of their own, apart from the training's collectives."""

from __future__ import annotations

import functools
from datetime import timedelta

import torch
import torch.distributed as dist


class RankSync:
    """Its group is made at first use, which all ranks must reach together. A pickled copy makes its own."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = None if timeout is None else timedelta(seconds=timeout)

    def __getstate__(self) -> dict[str, timedelta | None]:
        return {"_timeout": self._timeout}

    @functools.cached_property
    def group(self) -> dist.ProcessGroup:
        group = dist.new_group(backend="gloo", timeout=self._timeout)
        assert isinstance(group, dist.ProcessGroup)  # Every rank is a member.
        return group

    def all(self, flag: bool) -> bool:
        """Whether the flag is true on every rank. It waits until all have asked."""
        vote = torch.tensor(int(flag), device="cpu")
        dist.all_reduce(vote, dist.ReduceOp.MIN, self.group)
        return bool(vote)
