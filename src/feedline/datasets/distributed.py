"""One rank's share of a dataset."""

from __future__ import annotations

import copy
from typing import Any

from feedline.datasets.iterable import IterableDataset
from feedline.streams.plan import Part, Stride, late


def split_dataset_by_node(dataset: Any, rank: int, world_size: int, strategy: str = "auto") -> Any:
    """A `Dataset` is cut into consecutive chunks.

    A shuffled stream with known row counts is cut into equal lanes, and each rank reads only its own. Any other
    stream gives whole shards if they divide evenly, and else one row in `world_size`.

    With `strategy="examples"` it is always one row in `world_size`, taken after the last step that changes the
    number of rows. Each rank then reads everything, and in our loader all take the same number of steps.
    """
    if strategy not in ("auto", "examples"):
        raise ValueError(f'strategy must be "auto" or "examples", not {strategy!r}. For whole shards, use shard().')
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")
    if not isinstance(dataset, IterableDataset):
        return dataset.shard(world_size, rank)
    if dataset.ranks is not None:
        raise ValueError("This stream is split by node already.")
    dataset = copy.copy(dataset)
    dataset.ranks = int(rank), int(world_size)
    plan, part = dataset.plan, Part(int(rank), int(world_size), of_ranks=True)
    return dataset.with_plan(plan.split(part) if strategy == "auto" else late(plan, lambda rows: Stride(rows, part)))
