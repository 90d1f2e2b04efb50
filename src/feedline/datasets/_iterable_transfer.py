"""Streams from and to other forms. Each goes through the `Dataset` method or the reader of the same name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from feedline import datasets
from feedline.datasets._build.writer import Build, materialise
from feedline.datasets._formats.encoding import Block
from feedline.datasets._formats.formatting import to_pandas
from feedline.datasets._io.export import Target
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets._types import Cells, Columnar, Example, Path
from feedline.datasets.features import Features
from feedline.datasets.info import DatasetInfo

if TYPE_CHECKING:
    import pandas as pd
    import ray.data
    from huggingface_hub import CommitInfo

    from feedline.datasets import Dataset, IterableDataset

_BLOCK_ROWS = 1000


def _reads(builder: str) -> staticmethod[..., IterableDataset]:
    def read(
        path_or_paths: Path | Sequence[Path], split: str | None = None, features: Features | None = None, **options: Any
    ) -> IterableDataset:
        name = str(split or "train")
        return datasets.load_dataset(
            builder, data_files={name: path_or_paths}, split=name, features=features, streaming=True, **options
        )

    read.__doc__ = f"Stream {builder} files. `options` are the reader's."
    return staticmethod(read)


class Transfers:
    """The constructors and the exports of `IterableDataset`. An export reads the whole stream."""

    split: str | None
    info: DatasetInfo

    def chunks(self, size: int) -> Iterator[TableChunk]:
        raise NotImplementedError

    from_csv, from_json, from_text = _reads("csv"), _reads("json"), _reads("text")
    from_parquet, from_file = _reads("parquet"), _reads("arrow")

    @staticmethod
    def from_dict(mapping: Mapping[str, Cells], *args: Any, num_shards: int = 1, **kwargs: Any) -> IterableDataset:
        """A stream of these columns, in `num_shards` shards. The other arguments are those of `Dataset.from_dict`."""
        return datasets.Dataset.from_dict(mapping, *args, **kwargs).to_iterable_dataset(num_shards)

    @staticmethod
    def from_list(
        mapping: Sequence[Mapping[str, object]], *args: Any, num_shards: int = 1, **kwargs: Any
    ) -> IterableDataset:
        """A stream of these rows, in `num_shards` shards. The other arguments are those of `Dataset.from_list`."""
        return datasets.Dataset.from_list(mapping, *args, **kwargs).to_iterable_dataset(num_shards)

    @staticmethod
    def from_pandas(df: pd.DataFrame, *args: Any, num_shards: int = 1, **kwargs: Any) -> IterableDataset:
        """A stream of a DataFrame, in `num_shards` shards. The other arguments are those of `Dataset.from_pandas`."""
        return datasets.Dataset.from_pandas(df, *args, **kwargs).to_iterable_dataset(num_shards)

    def _blocks(self, size: int | None = None) -> Iterator[Block]:
        return (chunk.block() for chunk in self.chunks(size or _BLOCK_ROWS))

    def to_dataset(self) -> Dataset:
        """All the rows as a `Dataset`. It lives in temporary files, which are deleted with it."""
        table = materialise(lambda: Build(self._blocks()), None)[0]
        if not table.views:
            return datasets.Dataset.from_dict({}, info=self.info, split=self.split)
        return datasets.Dataset(table, self.info, self.split)

    @overload
    def to_dict(self, batch_size: int | None = None, batched: Literal[False] = False) -> Columnar: ...
    @overload
    def to_dict(self, batch_size: int | None = None, batched: bool = ...) -> Iterator[Columnar]: ...
    def to_dict(self, batch_size: int | None = None, batched: bool = False) -> Columnar | Iterator[Columnar]:
        """All the rows as a dict of columns or, if `batched`, an iterator of such dicts with `batch_size` rows each."""
        if batched:
            return (block.table.to_pydict() for block in self._blocks(batch_size))
        return self.to_dataset().to_dict()

    def to_list(self) -> list[Example]:
        """All the rows as a list of dicts."""
        return self.to_dataset().to_list()

    @overload
    def to_pandas(self, batch_size: int | None = None, batched: Literal[False] = False) -> pd.DataFrame: ...
    @overload
    def to_pandas(self, batch_size: int | None = None, batched: bool = ...) -> Iterator[pd.DataFrame]: ...
    def to_pandas(self, batch_size: int | None = None, batched: bool = False) -> pd.DataFrame | Iterator[pd.DataFrame]:
        """All the rows as a DataFrame or, if `batched`, an iterator of DataFrames with `batch_size` rows each."""
        if batched:
            return (to_pandas(block.table, block.features) for block in self._blocks(batch_size))
        return self.to_dataset().to_pandas()

    def to_csv(self, path_or_buf: Target, batch_size: int | None = None, **options: Any) -> int:
        """Write all the rows as `Dataset.to_csv` does, and return the number of bytes."""
        return self.to_dataset().to_csv(path_or_buf, batch_size, **options)

    def to_json(self, path_or_buf: Target, batch_size: int | None = None, **options: Any) -> int:
        """Write all the rows as `Dataset.to_json` does, and return the number of bytes."""
        return self.to_dataset().to_json(path_or_buf, batch_size, **options)

    def to_parquet(self, path_or_buf: Target, batch_size: int | None = None, **options: Any) -> int:
        """Write all the rows as `Dataset.to_parquet` does, and return the number of bytes."""
        return self.to_dataset().to_parquet(path_or_buf, batch_size, **options)

    def to_ray(self) -> ray.data.Dataset:
        """All the rows as a `ray.data.Dataset`."""
        return self.to_dataset().to_ray()

    def push_to_hub(self, repo_id: str, *args: Any, **options: Any) -> CommitInfo:
        """Upload all the rows as `Dataset.push_to_hub` does."""
        return self.to_dataset().push_to_hub(repo_id, *args, **options)
