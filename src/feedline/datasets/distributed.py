"""One rank's share of a dataset."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, TypeVar

from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets.iterable import IterableDataset
from feedline.streams.plan import Part, Plan, Stride, late

if TYPE_CHECKING:
    from feedline.datasets import Dataset

D = TypeVar("D", "Dataset", IterableDataset)


def split_dataset_by_node(dataset: D, rank: int, world_size: int, strategy: str = "auto") -> D:
    """The share of one rank, so that all the ranks together have each row once.

    >>> mine = split_dataset_by_node(dataset, rank=0, world_size=8)

    A `Dataset` is cut into parts of consecutive rows.

    A shuffled stream with known row counts is cut into equal lanes, and each rank reads only its own. Any other
    stream gives whole shards if they divide evenly, and else one row in `world_size`.

    With `strategy="examples"` it is always one row in `world_size`, taken after the last step that changes the
    number of rows. Each rank then reads everything, and in our loader all take the same number of steps. With
    `strategy="shards"` it is always whole shards.

    A second split divides this rank's share again.
    """
    if strategy not in ("auto", "examples", "shards"):
        raise ValueError(f'strategy must be "auto", "examples" or "shards", not {strategy!r}.')
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")
    if not isinstance(dataset, IterableDataset):
        return dataset.shard(world_size, rank)
    part = Part(int(rank), int(world_size), of_ranks=True)
    outer_rank, outer_world = dataset.ranks or (0, 1)
    split, layouts = copy.copy(dataset), dataset.layouts
    split.ranks = part.total * outer_rank + part.number, part.total * outer_world
    split.shares = (*dataset.shares, (part.number, part.total))
    if dataset.unsplit is not None:  # With no step between them, two splits are one into more parts.
        layouts, earlier = dataset.unsplit
        part, strategy = Part(*split.ranks, of_ranks=True), earlier if strategy == "auto" else strategy
    split = split.with_layouts(layouts.then(lambda plan: _divided(plan, part, strategy)))
    if part.total == world_size * outer_world:
        split.unsplit = layouts, strategy
    return split


def _divided(plan: Plan[TableChunk], part: Part, strategy: str) -> Plan[TableChunk]:
    if strategy == "examples":
        return late(plan, lambda rows: Stride(rows, part))
    if strategy == "auto":
        return plan.split(part)
    if plan.num_shards < part.total:
        raise ValueError(f"This stream has {plan.num_shards} shards, which is too few for {part.total} ranks.")
    return plan.sharded(part.total, part.number, contiguous=False)
