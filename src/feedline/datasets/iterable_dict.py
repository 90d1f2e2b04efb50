"""Streams by split."""

from __future__ import annotations

import functools
from typing import Any

from feedline.datasets.dataset_dict import DatasetDict, Splits, by_split, each
from feedline.datasets.iterable import IterableDataset

_each = functools.partial(each, kind=IterableDataset)


class IterableDatasetDict(Splits[IterableDataset]):
    """A verb is done to every split."""

    map, filter = _each("map"), _each("filter")
    shuffle, with_format = _each("shuffle"), _each("with_format")
    cast, cast_column = _each("cast"), _each("cast_column")
    select_columns, remove_columns = _each("select_columns"), _each("remove_columns")
    rename_column, rename_columns = _each("rename_column"), _each("rename_columns")
    column_names, num_columns = by_split("column_names"), by_split("num_columns")

    def push_to_hub(self, repo_id: str, *args: Any, **options: Any) -> Any:
        """As `DatasetDict.push_to_hub`, by way of temporary files."""
        splits = DatasetDict({split: stream.to_dataset() for split, stream in self.items()})
        return splits.push_to_hub(repo_id, *args, **options)
