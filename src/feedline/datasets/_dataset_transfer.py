"""A `Dataset` from and to other forms."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline import datasets
from feedline.datasets._build import columns as column_verbs
from feedline.datasets._build import constructors
from feedline.datasets._dataset_base import DatasetBase
from feedline.datasets._formats.encoding import columns_of
from feedline.datasets._formats.formatting import to_pandas
from feedline.datasets._io import disk, export, hf, ray_data
from feedline.datasets._io.pushing import Push
from feedline.datasets._io.reading import read_files
from feedline.datasets._stream.table_shards import TableShards
from feedline.datasets._table.table import OnDisk, Table
from feedline.datasets.features import Features
from feedline.datasets.info import DatasetInfo
from feedline.storage.finding import Finder
from feedline.streams.source import Source

Path = str | os.PathLike[str]


def _reads(builder: str) -> Any:
    def read(
        cls: type[DatasetTransfers],
        path_or_paths: Path | Sequence[Path],
        split: str | None = None,
        features: Features | None = None,
        cache_dir: Path | None = None,
        keep_in_memory: bool = False,
        num_proc: int | None = None,
        storage_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> DatasetTransfers:
        paths = [path_or_paths] if isinstance(path_or_paths, str | os.PathLike) else path_or_paths
        files = [file for path in paths for file in Finder(options=storage_options).find(path)]
        features = features and Features(features)
        table = read_files(builder, files, options, features, cache_dir=cache_dir, in_memory=keep_in_memory)
        return cls(table, DatasetInfo(builder_name=builder), split or "train")

    read.__doc__ = f"Read {builder} files, through the cache. `options` are the reader's."
    return classmethod(read)


class DatasetTransfers(DatasetBase):
    # Making one

    @classmethod
    def from_dict(
        cls,
        mapping: Mapping[str, Any],
        features: Features | None = None,
        info: DatasetInfo | None = None,
        split: str | None = None,
    ) -> Self:
        """From columns: lists, arrays or tensors."""
        return cls(constructors.from_columns(mapping, features or (info or DatasetInfo()).features), info, split)

    @classmethod
    def from_list(
        cls,
        mapping: Sequence[Mapping[str, Any]],
        features: Features | None = None,
        info: DatasetInfo | None = None,
        split: str | None = None,
    ) -> Self:
        """From rows. A key that some lack is None there."""
        return cls.from_dict(columns_of(mapping), features, info, split)

    @classmethod
    def from_pandas(
        cls,
        df: Any,
        features: Features | None = None,
        info: DatasetInfo | None = None,
        split: str | None = None,
        preserve_index: bool | None = None,
    ) -> Self:
        return cls(
            constructors.from_frame(df, features or (info or DatasetInfo()).features, preserve_index), info, split
        )

    @classmethod
    def from_generator(
        cls,
        generator: Callable[..., Iterable[Mapping[str, Any]]],
        features: Features | None = None,
        cache_dir: Path | None = None,
        keep_in_memory: bool = False,
        gen_kwargs: dict[str, Any] | None = None,
        *,
        split: str = "train",
        fingerprint: str | None = None,
    ) -> Self:
        """From rows that are written to disk as they come. With a `fingerprint`, they are kept for later runs."""
        caching = {"cache_dir": cache_dir, "in_memory": keep_in_memory}
        return cls(
            constructors.from_generator(generator, gen_kwargs or {}, features, fingerprint, **caching), split=split
        )

    from_csv = _reads("csv")
    from_json = _reads("json")
    from_parquet = _reads("parquet")
    from_text = _reads("text")

    @classmethod
    def from_file(cls, filename: Path, info: DatasetInfo | None = None, split: str | None = None) -> Self:
        """Map one Arrow file."""
        file = OnDisk(filename)
        return cls(Table.held_by([file], Features.from_arrow_schema(file.table.schema)), info, split)

    @classmethod
    def load_from_disk(
        cls, dataset_path: Path, keep_in_memory: bool | None = None, storage_options: dict[str, Any] | None = None
    ) -> Self:
        saved = disk.load(dataset_path, bool(keep_in_memory), storage_options)
        if not isinstance(saved, disk.Saved):
            raise FileNotFoundError(f"{dataset_path} holds the splits {list(saved)}. Use DatasetDict.load_from_disk.")
        return cls.from_saved(saved)

    @classmethod
    def from_hf(cls, dataset: Any) -> Self:
        """From a `datasets.Dataset`, sharing its memory."""
        return cls.from_saved(hf.from_theirs(dataset))

    def to_hf(self) -> Any:
        """As a `datasets.Dataset`, for code that checks the type.

        Memory is shared unless columns are in different orders.
        """
        return hf.to_theirs(self.as_saved())

    @classmethod
    def from_ray(cls, dataset: Any, features: Features | None = None) -> Self:
        """From a `ray.data.Dataset`, which it runs."""
        return cls(ray_data.from_ray(dataset, features))

    def to_ray(self) -> Any:
        """As a `ray.data.Dataset`, in the memory of the connected cluster."""
        return ray_data.to_ray(self._table)

    @classmethod
    def from_saved(cls, saved: disk.Saved) -> Self:
        dataset = cls(saved.table, saved.info, saved.split)
        dataset._format = saved.format
        return dataset

    def as_saved(self) -> disk.Saved:
        return disk.Saved(self._table, self._format, self.info, self.split)

    # Taking it elsewhere

    def to_dict(self) -> dict[str, list[Any]]:
        """The stored values, whatever the format."""
        return {name: view.column().to_pylist() for name, view in self._table.views.items()}

    def to_list(self) -> list[dict[str, Any]]:
        return self._table.arrow().to_pylist()

    def to_pandas(self, batch_size: int | None = None, batched: bool = False) -> Any:
        frames = (
            to_pandas(self._table.arrow(rows), self._table.features) for rows in self._table.spans(batch_size or 1000)
        )
        return frames if batched else to_pandas(self.data, self._table.features)

    def to_parquet(
        self,
        path_or_buf: Any,
        batch_size: int | None = None,
        storage_options: dict[str, Any] | None = None,
        **parquet_writer_kwargs: Any,
    ) -> int:
        """`batch_size` is the rows in a row group. Images and sounds go into the file."""
        return export.write_parquet(self._table, path_or_buf, batch_size, storage_options, **parquet_writer_kwargs)

    def to_csv(
        self,
        path_or_buf: Any,
        batch_size: int | None = None,
        *,
        storage_options: dict[str, Any] | None = None,
        sep: str = ",",
        header: bool = True,
        index: bool = False,
        for_spreadsheet: bool = False,
    ) -> int:
        """Lists and structs are written as JSON. `for_spreadsheet` puts `'` before text that looks like a formula."""
        table = self._table
        if index:
            table = column_verbs.side_by_side([constructors.from_columns({"": np.arange(len(self))}, None), table])
        return export.write_csv(table, path_or_buf, batch_size, sep, header, for_spreadsheet, storage_options)

    def to_json(
        self,
        path_or_buf: Any,
        batch_size: int | None = None,
        *,
        storage_options: dict[str, Any] | None = None,
        orient: str = "records",
        lines: bool = True,
        force_ascii: bool = True,
        indent: int | None = None,
    ) -> int:
        """JSON Lines, or with `lines=False` one list. Bytes are written in base64, and times in ISO 8601."""
        if orient != "records":
            raise ValueError('Only orient="records" is written. For the others, use to_pandas().to_json().')
        return export.write_json(self._table, path_or_buf, batch_size, lines, force_ascii, indent, storage_options)

    def save_to_disk(
        self,
        dataset_path: Path,
        max_shard_size: str | int | None = None,
        num_shards: int | None = None,
        num_proc: int | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write a folder that `load_from_disk` opens, ours or that of `datasets`.

        The folder may be at a URL, such as `s3://bucket/name`. If killed, it leaves the old or the new.
        """
        disk.save(self.as_saved(), dataset_path, max_shard_size, num_shards, num_proc, storage_options)

    def to_iterable_dataset(self, num_shards: int = 1) -> datasets.IterableDataset:
        """A stream of these rows under this format, in `num_shards` consecutive shards."""
        if not 1 <= num_shards <= max(len(self), 1):
            raise ValueError(f"num_shards must be from 1 to the {len(self)} rows, not {num_shards}.")
        source = Source.of(TableShards(self._table, num_shards))
        return datasets.IterableDataset(source, self.info, self.split, self._format)

    def push_to_hub(
        self,
        repo_id: str,
        config_name: str = "default",
        set_default: bool | None = None,
        split: str | None = None,
        **options: Any,
    ) -> Any:
        """Replace this split on the Hub, in one commit. `options` are the fields of `pushing.Push`."""
        tables = {str(split or self.split or "train"): self._table}
        return Push(repo_id, config_name, set_default, **options).run(tables)
