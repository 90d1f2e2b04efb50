"""A `Dataset` from and to other forms."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np

from feedline import datasets
from feedline.datasets._build import columns as column_verbs
from feedline.datasets._build import constructors
from feedline.datasets._build.writer import Caching
from feedline.datasets._dataset_base import DatasetBase
from feedline.datasets._formats.encoding import columns_of
from feedline.datasets._formats.formatting import to_pandas
from feedline.datasets._io import disk, export, hf, ray_data
from feedline.datasets._io.pushing import Push
from feedline.datasets._io.reading import read_files
from feedline.datasets._stream.table_shards import TableShards
from feedline.datasets._table.table import OnDisk, Table
from feedline.datasets._types import Cells, Columnar, Example, Path
from feedline.datasets.features import Features
from feedline.datasets.info import DatasetInfo
from feedline.storage.finding import Finder
from feedline.storage.remote import StorageOptions
from feedline.streams.source import Source

if TYPE_CHECKING:
    import datasets as hugging_face
    import pandas as pd
    import ray.data
    from huggingface_hub import CommitInfo


def _read_files(
    builder: str,
    path_or_paths: Path | Sequence[Path],
    split: str | None = None,
    features: Features | None = None,
    cache_dir: Path | None = None,
    keep_in_memory: bool = False,
    num_proc: int | None = None,
    storage_options: StorageOptions | None = None,
    **options: object,
) -> tuple[Table, DatasetInfo, str]:
    paths = [path_or_paths] if isinstance(path_or_paths, str | os.PathLike) else path_or_paths
    files = [file for path in paths for file in Finder(options=storage_options).find(path)]
    features = features and Features(features)
    table = read_files(builder, files, options, features, cache_dir=cache_dir, in_memory=keep_in_memory)
    return table, DatasetInfo(builder_name=builder), split or "train"


class DatasetTransfers(DatasetBase):
    # Making one

    @classmethod
    def from_dict(
        cls,
        mapping: Mapping[str, Cells],
        features: Features | None = None,
        info: DatasetInfo | None = None,
        split: str | None = None,
    ) -> Self:
        """Make a dataset from columns, which may be lists, arrays or tensors.

        >>> Dataset.from_dict({"x": [1, 2]})[0]
        {'x': 1}
        """
        return cls(constructors.from_columns(mapping, features or (info or DatasetInfo()).features), info, split)

    @classmethod
    def from_list(
        cls,
        mapping: Sequence[Mapping[str, object]],
        features: Features | None = None,
        info: DatasetInfo | None = None,
        split: str | None = None,
    ) -> Self:
        """Make a dataset from rows. A key that some rows lack is None there.

        >>> Dataset.from_list([{"x": 1}, {"y": 2}])[0]
        {'x': 1, 'y': None}
        """
        return cls.from_dict(columns_of(mapping), features, info, split)

    @classmethod
    def from_pandas(
        cls,
        df: pd.DataFrame,
        features: Features | None = None,
        info: DatasetInfo | None = None,
        split: str | None = None,
        preserve_index: bool | None = None,
    ) -> Self:
        """Make a dataset from a data frame. An index that is not a plain count becomes a column.

        >>> Dataset.from_pandas(dataset.to_pandas()).shape
        (4, 2)
        """
        table = constructors.from_frame(df, features or (info or DatasetInfo()).features, preserve_index)
        return cls(table, info, split)

    @classmethod
    def from_generator(
        cls,
        generator: Callable[..., Iterable[Mapping[str, object]]],
        features: Features | None = None,
        cache_dir: Path | None = None,
        keep_in_memory: bool = False,
        gen_kwargs: Mapping[str, object] | None = None,
        *,
        split: str = "train",
        fingerprint: str | None = None,
    ) -> Self:
        """Make a dataset from rows, which are written to disk as they come. A `fingerprint` keeps them for later runs.

        >>> len(Dataset.from_generator(lambda: ({"n": n} for n in range(3))))
        3
        """
        caching = Caching(cache_dir=cache_dir, in_memory=keep_in_memory)
        table = constructors.from_generator(generator, gen_kwargs or {}, features, fingerprint, **caching)
        return cls(table, split=split)

    @classmethod
    def from_csv(cls, path_or_paths: Path | Sequence[Path], *args: Any, **options: Any) -> Self:
        """Read CSV files, through the cache.

        It also takes `split`, `features`, `cache_dir`, `keep_in_memory`, `storage_options` and the reader's options.

        >>> Dataset.from_csv("rows-*.csv", sep=";")  # doctest: +SKIP
        """
        return cls(*_read_files("csv", path_or_paths, *args, **options))

    @classmethod
    def from_json(cls, path_or_paths: Path | Sequence[Path], *args: Any, **options: Any) -> Self:
        """Read JSON or JSON Lines files, through the cache.

        It also takes `split`, `features`, `cache_dir`, `keep_in_memory`, `storage_options` and the reader's options.

        >>> Dataset.from_json("rows.json", field="data")  # doctest: +SKIP
        """
        return cls(*_read_files("json", path_or_paths, *args, **options))

    @classmethod
    def from_parquet(cls, path_or_paths: Path | Sequence[Path], *args: Any, **options: Any) -> Self:
        """Read Parquet files, through the cache.

        It also takes `split`, `features`, `cache_dir`, `keep_in_memory`, `storage_options` and the reader's options.

        >>> Dataset.from_parquet("rows.parquet", columns=["text"])  # doctest: +SKIP
        """
        return cls(*_read_files("parquet", path_or_paths, *args, **options))

    @classmethod
    def from_text(cls, path_or_paths: Path | Sequence[Path], *args: Any, **options: Any) -> Self:
        """Read text files into the column "text", through the cache.

        It also takes `split`, `features`, `cache_dir`, `keep_in_memory`, `storage_options` and the reader's options.

        >>> Dataset.from_text("book.txt", sample_by="paragraph")  # doctest: +SKIP
        """
        return cls(*_read_files("text", path_or_paths, *args, **options))

    @classmethod
    def from_file(cls, filename: Path, info: DatasetInfo | None = None, split: str | None = None) -> Self:
        """Open one Arrow file. It is memory-mapped, and not read.

        >>> Dataset.from_file("data-00000-of-00001.arrow")  # doctest: +SKIP
        """
        file = OnDisk(filename)
        return cls(Table.held_by([file], Features.from_arrow_schema(file.table.schema)), info, split)

    @classmethod
    def load_from_disk(
        cls, dataset_path: Path, keep_in_memory: bool | None = None, storage_options: StorageOptions | None = None
    ) -> Self:
        """Open a folder that `save_to_disk` has written, ours or that of `datasets`.

        >>> dataset.save_to_disk("saved")
        >>> len(Dataset.load_from_disk("saved"))
        4
        """
        saved = disk.load(dataset_path, bool(keep_in_memory), storage_options)
        if not isinstance(saved, disk.Saved):
            raise FileNotFoundError(f"{dataset_path} holds the splits {list(saved)}. Use DatasetDict.load_from_disk.")
        return cls.from_saved(saved)

    @classmethod
    def from_hf(cls, dataset: hugging_face.Dataset) -> Self:
        """Make a dataset from a `datasets.Dataset`, whose memory it shares.

        >>> Dataset.from_hf(datasets.load_dataset("owner/name", split="train"))  # doctest: +SKIP
        """
        return cls.from_saved(hf.from_theirs(dataset))

    def to_hf(self) -> hugging_face.Dataset:
        """As a `datasets.Dataset`, for code that checks the type.

        Memory is shared unless columns are in different orders.

        >>> trainer = SFTTrainer(model, train_dataset=dataset.to_hf())  # doctest: +SKIP
        """
        return hf.to_theirs(self.as_saved())

    @classmethod
    def from_ray(cls, dataset: ray.data.Dataset, features: Features | None = None) -> Self:
        """Make a dataset from a `ray.data.Dataset`, which it runs.

        >>> Dataset.from_ray(ray.data.range(10))  # doctest: +SKIP
        """
        return cls(ray_data.from_ray(dataset, features))

    def to_ray(self) -> ray.data.Dataset:
        """As a `ray.data.Dataset`, in the memory of the connected cluster.

        >>> dataset.to_ray().count()  # doctest: +SKIP
        """
        return ray_data.to_ray(self._table)

    @classmethod
    def from_saved(cls, saved: disk.Saved) -> Self:
        """The reverse of `as_saved`."""
        dataset = cls(saved.table, saved.info, saved.split)
        dataset._format = saved.format
        return dataset

    def as_saved(self) -> disk.Saved:
        """The table, the format, the info and the split, for the modules that save or combine datasets."""
        return disk.Saved(self._table, self._format, self.info, self.split)

    # Taking it elsewhere

    def to_dict(self) -> Columnar:
        """The stored values by column, whatever the format.

        >>> dataset.to_dict()["label"]
        [0, 1, 0, 1]
        """
        return {name: view.column().to_pylist() for name, view in self._table.views.items()}

    def to_list(self) -> list[Example]:
        """The stored values by row, whatever the format.

        >>> dataset.to_list()[0]
        {'text': 'a', 'label': 0}
        """
        return self._table.arrow().to_pylist()

    @overload
    def to_pandas(self, batch_size: int | None = None, batched: Literal[False] = False) -> pd.DataFrame: ...
    @overload
    def to_pandas(self, batch_size: int | None = None, batched: bool = ...) -> Iterator[pd.DataFrame]: ...
    def to_pandas(self, batch_size: int | None = None, batched: bool = False) -> pd.DataFrame | Iterator[pd.DataFrame]:
        """One data frame, or with `batched` an iterator of frames that have `batch_size` rows each.

        >>> dataset.to_pandas().shape
        (4, 2)
        """
        frames = (
            to_pandas(self._table.arrow(rows), self._table.features) for rows in self._table.spans(batch_size or 1000)
        )
        return frames if batched else to_pandas(self.data, self._table.features)

    def to_parquet(
        self,
        path_or_buf: export.Target,
        batch_size: int | None = None,
        storage_options: StorageOptions | None = None,
        **parquet_writer_kwargs: object,
    ) -> int:
        """Write a Parquet file, with any images and sounds inside it, and return its size.

        `batch_size` is the number of rows in a row group.

        >>> size = dataset.to_parquet("rows.parquet")
        """
        return export.write_parquet(self._table, path_or_buf, batch_size, storage_options, **parquet_writer_kwargs)

    def to_csv(
        self,
        path_or_buf: export.Target,
        batch_size: int | None = None,
        *,
        storage_options: StorageOptions | None = None,
        sep: str = ",",
        header: bool = True,
        index: bool = False,
        for_spreadsheet: bool = False,
    ) -> int:
        """Write a CSV file, and return its size.

        Lists and structs are written as JSON. `for_spreadsheet` puts `'` before text that looks like a formula.

        >>> size = dataset.to_csv("rows.csv", sep=";")
        """
        table = self._table
        if index:
            table = column_verbs.side_by_side([constructors.from_columns({"": np.arange(len(self))}, None), table])
        return export.write_csv(table, path_or_buf, batch_size, sep, header, for_spreadsheet, storage_options)

    def to_json(
        self,
        path_or_buf: export.Target,
        batch_size: int | None = None,
        *,
        storage_options: StorageOptions | None = None,
        orient: str = "records",
        lines: bool = True,
        force_ascii: bool = True,
        indent: int | None = None,
    ) -> int:
        """Write JSON Lines, or with `lines=False` one list, and return the size.

        Bytes are written in base64, and times in ISO 8601.

        >>> size = dataset.to_json("rows.jsonl")
        """
        if orient != "records":
            raise ValueError('Only orient="records" is written. For the others, use to_pandas().to_json().')
        return export.write_json(self._table, path_or_buf, batch_size, lines, force_ascii, indent, storage_options)

    def save_to_disk(
        self,
        dataset_path: Path,
        max_shard_size: str | int | None = None,
        num_shards: int | None = None,
        num_proc: int | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write a folder that `load_from_disk` opens, ours or that of `datasets`.

        The folder may be at a URL, such as `s3://bucket/name`. A save that is killed leaves either the old dataset or
        the new one, and never a mix.

        >>> dataset.save_to_disk("saved", max_shard_size="1GB")
        """
        disk.save(self.as_saved(), dataset_path, max_shard_size, num_shards, num_proc, storage_options)

    def to_iterable_dataset(self, num_shards: int = 1) -> datasets.IterableDataset:
        """A stream of these rows under this format, in `num_shards` consecutive shards.

        >>> next(iter(dataset.to_iterable_dataset(num_shards=2)))
        {'text': 'a', 'label': 0}
        """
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
    ) -> CommitInfo:
        """Replace this split on the Hub, in one commit.

        The `options` are `data_dir`, `commit_message`, `commit_description`, `private`, `token`, `revision`,
        `create_pr`, `max_shard_size` and `num_shards`.

        >>> dataset.push_to_hub("owner/name", private=True)  # doctest: +SKIP
        """
        tables = {str(split or self.split or "train"): self._table}
        return Push(repo_id, config_name, set_default, **options).run(tables)
