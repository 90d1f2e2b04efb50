"""The types that the pipes' signatures share."""

from __future__ import annotations

from collections.abc import Hashable
from os import PathLike
from typing import IO, Any, Protocol, TypeVar

T = TypeVar("T")
U = TypeVar("U")
K = TypeVar("K", bound=Hashable)
T_co = TypeVar("T_co", covariant=True)

Fields = Hashable | list[int] | list[str]  # The index or key of one field of an item, or a list or tuple of them.
Path = str | PathLike[str]
FileObject = IO[Any]  # The mode that it was opened in says whether it gives text or bytes.
NamedFile = tuple[str, FileObject]
NamedBinary = tuple[str, IO[bytes]]


class RandomAccess(Protocol[T_co]):
    """A list, a dict, an array or a dataset."""

    def __getitem__(self, key: Any, /) -> T_co: ...

    def __len__(self) -> int: ...
