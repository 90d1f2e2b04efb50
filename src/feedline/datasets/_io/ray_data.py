"""Tables to and from Ray Data."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from feedline.core.deferred import Deferred
from feedline.datasets._build.writer import Build, materialise
from feedline.datasets._formats.encoding import Block
from feedline.datasets._io.disk import portable_blocks
from feedline.datasets._table.table import Table
from feedline.datasets.features import Features

if TYPE_CHECKING:
    from ray.data import Dataset

cluster = Deferred("feedline.execution.cluster")

_BLOCK_BYTES = 64 << 20


def to_ray(table: Table) -> Dataset:
    """Images and sounds go with their bytes, since the nodes may not see their files."""
    ray = cluster.connected_ray()
    blocks = [ray.put(block) for block in portable_blocks(table, _BLOCK_BYTES)]
    return ray.data.from_arrow_refs(blocks or [ray.put(table.features.arrow_schema.empty_table())])


def from_ray(dataset: Dataset, features: Features | None) -> Table:
    """Block by block and in order, into temporary files."""
    cluster.connected_ray()
    options = dataset.context.execution_options
    ordered, options.preserve_order = options.preserve_order, True

    def block_of(table: pa.Table) -> Block:
        block = Block.of(table, "the Ray dataset")
        wanted = block.features if features is None else Features(features)
        return block._replace(table=block.conform(wanted), features=wanted)

    try:
        tables = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
        return materialise(lambda: Build(map(block_of, tables)), None)[0]
    finally:
        options.preserve_order = ordered
