"""One rank's share of a dataset."""

from __future__ import annotations

import copy
from typing import Any

from feedline.datasets.iterable import IterableDataset
from feedline.streams.plan import Part


def split_dataset_by_node(dataset: Any, rank: int, world_size: int) -> Any:
    """A `Dataset` is cut into consecutive chunks.

    A shuffled stream with known row counts is cut into equal lanes, and each rank reads only its own. Any other
    stream gives whole shards if they divide evenly, and else one row in `world_size`.
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")
    if not isinstance(dataset, IterableDataset):
        return dataset.shard(world_size, rank)
    if dataset.ranks is not None:
        raise ValueError("This stream is split by node already.")
    dataset = copy.copy(dataset)
    dataset.ranks = int(rank), int(world_size)
    return dataset.with_plan(dataset.plan.split(Part(int(rank), int(world_size), of_ranks=True)))
