"""The types of what users give to a table and get from it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

Path = str | os.PathLike[str]
DataFiles = Path | Sequence[Path] | Mapping[str, Path | Sequence[Path]]

# The type of a cell is known only from the data, so these two are as exact as a type can be.
Example = dict[str, Any]  # One row: a cell for each column.
Columnar = dict[str, Any]  # Several rows: a list, an array or a tensor for each column.

# A function of a batch of columns, or a function for the cells of each column that is named.
Transform = Callable[[Columnar], Mapping[str, object]] | Mapping[str, Callable[..., object]]


class Cells(Protocol):
    """One column as the user has it: a list, an array, a tensor, a pandas series or an Arrow array."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[object]: ...
