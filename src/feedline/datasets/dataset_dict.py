"""Datasets by split."""

from __future__ import annotations

import functools
import html
import os
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from feedline.datasets._io import disk
from feedline.datasets._io.pushing import Push
from feedline.datasets.dataset import Dataset

T = TypeVar("T")


def each(name: str, kind: type = Dataset) -> Any:
    """The verb of this name, done to each split."""

    @functools.wraps(getattr(kind, name))
    def verb(self: Any, *args: Any, **kwargs: Any) -> Any:
        results = {split: getattr(dataset, name)(*args, **kwargs) for split, dataset in self.items()}
        if name.startswith(("set_", "reset_")):
            return None
        return results if name == "unique" else type(self)(results)

    return verb


def by_split(name: str) -> Any:
    return property(lambda self: {split: getattr(dataset, name) for split, dataset in self.items()})


def _reads(name: str) -> Any:
    def read(cls: Any, path_or_paths: Mapping[str, Any], **options: Any) -> Any:
        return cls({split: getattr(Dataset, name)(paths, split, **options) for split, paths in path_or_paths.items()})

    return classmethod(read)


class Splits(dict[str, T]):
    def __missing__(self, key: Any) -> T:
        raise KeyError(f"There is no split {key!r}. Pick one of {list(self)} first.")

    def __repr__(self) -> str:
        lines = "\n".join(f"{split}: {dataset!r}" for split, dataset in self.items()).replace("\n", "\n    ")
        return f"{type(self).__name__}({{\n    {lines}\n}})"


class DatasetDict(Splits[Dataset]):
    """A verb is done to every split."""

    map, filter, sort, unique = each("map"), each("filter"), each("sort"), each("unique")
    flatten, flatten_indices = each("flatten"), each("flatten_indices")
    cast, cast_column = each("cast"), each("cast_column")
    select_columns, remove_columns = each("select_columns"), each("remove_columns")
    rename_column, rename_columns = each("rename_column"), each("rename_columns")
    with_format, set_format, reset_format = each("with_format"), each("set_format"), each("reset_format")
    with_transform, set_transform = each("with_transform"), each("set_transform")

    column_names, num_rows, num_columns = by_split("column_names"), by_split("num_rows"), by_split("num_columns")
    shape, data, cache_files = by_split("shape"), by_split("data"), by_split("cache_files")

    from_csv, from_json = _reads("from_csv"), _reads("from_json")
    from_parquet, from_text = _reads("from_parquet"), _reads("from_text")

    def _repr_html_(self) -> str:
        return "".join(f"<h4>{html.escape(str(split))}</h4>{dataset._repr_html_()}" for split, dataset in self.items())

    def shuffle(self, seeds: int | Mapping[str, int] | None = None, seed: int | None = None, **options: Any) -> Self:
        """With one seed for all, or one for each split."""
        chosen = seed if seeds is None else seeds
        return type(self)(
            {s: d.shuffle(chosen[s] if isinstance(chosen, Mapping) else chosen, **options) for s, d in self.items()}
        )

    def class_encode_column(self, column: str, include_nulls: bool = False) -> Self:
        """The classes are those of all the splits, so each has one number even if a split lacks it."""
        encoded = {split: dataset.class_encode_column(column, include_nulls) for split, dataset in self.items()}
        names = sorted({name for dataset in encoded.values() for name in dataset.features[column].names})
        return type(self)(
            {split: dataset.class_encode_column(column, include_nulls, names=names) for split, dataset in self.items()}
        )

    def save_to_disk(
        self,
        dataset_dict_path: str | os.PathLike[str],
        max_shard_size: Any = None,
        num_shards: Mapping[str, int] | None = None,
        num_proc: int | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """All the splits are replaced at once."""
        disk.save(
            {str(split): dataset.as_saved() for split, dataset in self.items()},
            dataset_dict_path,
            max_shard_size,
            num_shards,
            num_proc,
            storage_options,
        )

    def push_to_hub(
        self, repo_id: str, config_name: str = "default", set_default: bool | None = None, **options: Any
    ) -> Any:
        """Replace these splits on the Hub, in one commit. `options` are the fields of `pushing.Push`."""
        tables = {str(split): dataset.as_saved().table for split, dataset in self.items()}
        return Push(repo_id, config_name, set_default, **options).run(tables)

    @classmethod
    def load_from_disk(
        cls,
        dataset_dict_path: str | os.PathLike[str],
        keep_in_memory: bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> Self:
        saved = disk.load(dataset_dict_path, bool(keep_in_memory), storage_options)
        if isinstance(saved, disk.Saved):
            raise FileNotFoundError(f"{dataset_dict_path} holds a single dataset. Use Dataset.load_from_disk.")
        return cls({name: Dataset.from_saved(split) for name, split in saved.items()})

    @classmethod
    def from_hf(cls, splits: Mapping[str, Any]) -> Self:
        return cls({str(split): Dataset.from_hf(dataset) for split, dataset in splits.items()})

    def to_hf(self) -> Any:
        import datasets

        return datasets.DatasetDict({split: dataset.to_hf() for split, dataset in self.items()})
