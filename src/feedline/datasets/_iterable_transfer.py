"""Streams from and to other forms. Each goes through the `Dataset` method or the reader of the same name."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

from feedline import datasets
from feedline.datasets._build.writer import Build, materialise
from feedline.datasets._formats.encoding import Block
from feedline.datasets._formats.formatting import to_pandas
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets.features import Features
from feedline.datasets.info import DatasetInfo

if TYPE_CHECKING:
    import pandas as pd
    import ray.data

    from feedline.datasets import Dataset, IterableDataset

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Target = str | os.PathLike[str] | IO[bytes] | IO[str]
_BLOCK_ROWS = 1000


def _reads(builder: str) -> staticmethod[..., IterableDataset]:
    def read(
        path_or_paths: Paths, split: str | None = None, features: Features | None = None, **options: Any
    ) -> IterableDataset:
        name = str(split or "train")
        return datasets.load_dataset(
            builder, data_files={name: path_or_paths}, split=name, features=features, streaming=True, **options
        )

    read.__doc__ = f"Stream {builder} files. `options` are the reader's."
    return staticmethod(read)


class Transfers:
    split: str | None
    info: DatasetInfo

    def chunks(self, size: int) -> Iterator[TableChunk]:
        raise NotImplementedError

    from_csv, from_json, from_text = _reads("csv"), _reads("json"), _reads("text")
    from_parquet, from_file = _reads("parquet"), _reads("arrow")

    @staticmethod
    def from_dict(mapping: Mapping[str, Any], *args: Any, num_shards: int = 1, **kwargs: Any) -> IterableDataset:
        return datasets.Dataset.from_dict(mapping, *args, **kwargs).to_iterable_dataset(num_shards)

    @staticmethod
    def from_list(
        mapping: Sequence[Mapping[str, object]], *args: Any, num_shards: int = 1, **kwargs: Any
    ) -> IterableDataset:
        return datasets.Dataset.from_list(mapping, *args, **kwargs).to_iterable_dataset(num_shards)

    @staticmethod
    def from_pandas(df: pd.DataFrame, *args: Any, num_shards: int = 1, **kwargs: Any) -> IterableDataset:
        return datasets.Dataset.from_pandas(df, *args, **kwargs).to_iterable_dataset(num_shards)

    def _blocks(self, size: int | None = None) -> Iterator[Block]:
        return (chunk.block() for chunk in self.chunks(size or _BLOCK_ROWS))

    def to_dataset(self) -> Dataset:
        """All the rows as a `Dataset`, in temporary files that go when it does."""
        table = materialise(lambda: Build(self._blocks()), None)[0]
        if not table.views:
            return datasets.Dataset.from_dict({}, info=self.info, split=self.split)
        return datasets.Dataset(table, self.info, self.split)

    def to_dict(self, batch_size: int | None = None, batched: bool = False) -> Any:
        if batched:
            return (block.table.to_pydict() for block in self._blocks(batch_size))
        return self.to_dataset().to_dict()

    def to_list(self) -> list[dict[str, Any]]:
        return self.to_dataset().to_list()

    def to_pandas(self, batch_size: int | None = None, batched: bool = False) -> Any:
        if batched:
            return (to_pandas(block.table, block.features) for block in self._blocks(batch_size))
        return self.to_dataset().to_pandas()

    def to_csv(self, path_or_buf: Target, batch_size: int | None = None, **options: Any) -> int:
        return self.to_dataset().to_csv(path_or_buf, batch_size, **options)

    def to_json(self, path_or_buf: Target, batch_size: int | None = None, **options: Any) -> int:
        return self.to_dataset().to_json(path_or_buf, batch_size, **options)

    def to_parquet(self, path_or_buf: Target, batch_size: int | None = None, **options: Any) -> int:
        return self.to_dataset().to_parquet(path_or_buf, batch_size, **options)

    def to_ray(self) -> ray.data.Dataset:
        return self.to_dataset().to_ray()

    def push_to_hub(self, repo_id: str, *args: Any, **options: Any) -> Any:
        return self.to_dataset().push_to_hub(repo_id, *args, **options)
