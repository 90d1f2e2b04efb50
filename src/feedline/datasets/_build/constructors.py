"""Tables from Python objects, pandas and generators."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Unpack

import pyarrow as pa

from feedline.datasets._build.writer import Build, Caching, materialise
from feedline.datasets._formats.copies import copy_of
from feedline.datasets._formats.encoding import Block, columns_of, encode_columns
from feedline.datasets._progress import progress_bar
from feedline.datasets._table.table import BLOCK_BYTES, Table
from feedline.datasets._types import Cells
from feedline.datasets.features import Features

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS = 1000


def _block(
    columns: Mapping[str, Cells], features: Features | None, origin: str = "the data", first_row: int = 0
) -> Block:
    if features is None:
        return encode_columns(columns, origin=origin, first_row=first_row)
    features = Features(features)
    block = encode_columns(columns, features, origin=origin, first_row=first_row)
    return block._replace(table=block.conform(features), features=features)


def from_columns(columns: Mapping[str, Cells], features: Features | None, before: Features | None = None) -> Table:
    if before is not None:
        return Table.in_memory(*encode_columns(columns, before=before)[:2])
    if features is not None and columns and (missing := [name for name in features if name not in columns]):
        raise ValueError(f"The data has no column {missing[0]!r}, which features= names.")
    return Table.in_memory(*_block(columns, features)[:2])


def from_frame(frame: pd.DataFrame, features: Features | None, preserve_index: bool | None) -> Table:
    """As in `datasets`, an index that is not a plain count becomes a column."""
    columns = {str(name): frame[name] for name in frame.columns}
    if len(columns) < len(frame.columns) or not frame.columns.is_unique:
        raise ValueError(f"Two columns have the same name: {list(frame.columns)}")
    # In a column of objects, pandas has NaN for "missing".
    columns = {
        n: c.astype(object).where(c.notna(), None) if c.dtype == object else c.copy() for n, c in columns.items()
    }
    index = pa.Table.from_pandas(frame[[]], preserve_index=preserve_index)
    columns |= {name: index[name] for name in index.column_names if features is None or name in features}
    return from_columns(columns, features)


def row_blocks(rows: Iterable[Mapping[str, object]], features: Features | None, origin: str) -> Iterator[Block]:
    """Blocks start small, and grow for as long as that keeps them within BLOCK_BYTES."""
    remaining, done, size = iter(rows), 0, 16
    while part := list(map(copy_of, itertools.islice(remaining, size))):
        block = _block(columns_of(part), features, origin, done)
        yield block
        done += len(part)
        size = max(min(4 * size, _MOST_ROWS, BLOCK_BYTES * len(part) // (block.table.nbytes + 1)), 1)


def from_generator(
    generator: Callable[..., Iterable[Mapping[str, object]]],
    arguments: Mapping[str, object],
    features: Features | None,
    fingerprint: str | None,
    **caching: Unpack[Caching],
) -> Table:
    """What a generator reads is hidden from us, so its rows are cached only under a `fingerprint` of the user's."""

    def blocks() -> Iterator[Block]:
        with progress_bar("Generating") as bar:
            for block in row_blocks(generator(**arguments), features, "the generator's rows"):
                bar.update(len(block.table))
                yield block

    key = None if fingerprint is None else ["generator", fingerprint]
    table = materialise(lambda: Build(blocks()), key, **caching)[0]
    return table if table.views or features is None else from_columns({}, features)
