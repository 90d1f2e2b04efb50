"""What a user's type checker must see of pipes. mypy checks this file, and nothing runs it."""

import json
from collections.abc import Iterator
from typing import IO, Any, assert_type

from feedline.datapipes import DataChunk, IterDataPipe, MapDataPipe
from feedline.datapipes.iter import FileLister, IterableWrapper, Mapper, SampleMultiplexer
from feedline.datapipes.map import SequenceWrapper


def padded(number: int, width: int) -> str:
    return str(number).zfill(width)


class Twice(IterDataPipe[int]):
    def __iter__(self) -> Iterator[int]:
        yield from (1, 1)


def iterable_pipes() -> None:
    numbers = IterableWrapper(range(9)).shuffle().filter(lambda n: n > 2)
    assert_type(next(iter(numbers)), int)
    assert_type(len(numbers), int)
    assert_type(numbers.map(lambda n: n / 2), IterDataPipe[float])
    assert_type(numbers.map(padded, width=3), IterDataPipe[str])
    assert_type(Mapper(numbers, str), Mapper[str])
    assert_type(Twice().flatmap(lambda n: [str(n)]), IterDataPipe[str])
    assert_type(numbers.batch(2), IterDataPipe[DataChunk[int]])
    assert_type(numbers.batch(2, wrapper_class=tuple), IterDataPipe[tuple[int, ...]])
    assert_type(numbers.batch(2).unbatch(), IterDataPipe[int])
    assert_type(numbers.zip(["a"]).enumerate(), IterDataPipe[tuple[int, tuple[int, str]]])
    assert_type(numbers.concat(["a"]), IterDataPipe[int | str])
    assert_type(numbers.fork(2), list[IterDataPipe[int]])
    assert_type(numbers.random_split({"a": 1, "b": 1}, 0), list[IterDataPipe[int]])
    assert_type(numbers.random_split({"a": 1, "b": 1}, 0, target="a"), IterDataPipe[int])
    assert_type(SampleMultiplexer({numbers: 1.0}), SampleMultiplexer[int])
    assert_type(numbers.enumerate().map(str, input_col=1), IterDataPipe[Any])
    numbers.map(str.upper)  # type: ignore[arg-type]


def files() -> None:
    members = FileLister(".").open_files("b").load_from_tar()
    assert_type(members, IterDataPipe[tuple[str, IO[bytes]]])
    members.map(lambda pair: json.load(pair[1]))
    FileLister(".").readlines()  # type: ignore[misc]


def map_pipes() -> None:
    words = SequenceWrapper(["a", "bc"])
    assert_type(words[0], str)
    assert_type(SequenceWrapper({"a": 1})["a"], int)
    assert_type(words.map(len).batch(2), MapDataPipe[DataChunk[int]])
    assert_type(words.shuffle(), IterDataPipe[str])
