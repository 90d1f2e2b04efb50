"""The base of iterable pipes, with the functional form of each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Literal, overload

import torch.utils.data as stock

from feedline.core.collate import default_collate
from feedline.datapipes import iter as pipes
from feedline.datapipes._items import DataChunk
from feedline.datapipes._pipe import Pipe
from feedline.datapipes._types import Fields, K, NamedBinary, NamedFile, Path, T_co, U

if TYPE_CHECKING:
    from feedline.datapipes.iter.selecting import Seed
    from feedline.datapipes.map import MapDataPipe


class IterDataPipe(Pipe[T_co], stock.IterDataPipe[T_co]):
    """A chain of steps. For a step of your own, subclass it and define `__iter__`.

    That runs in the training process. If it keeps nothing from one item to the next, set `itemwise = True` on the
    class, and it runs on the workers.

    >>> IterableWrapper(range(10)).shuffle().map(lambda n: n * n).batch(4)
    """

    if TYPE_CHECKING:  # A pipe whose length is unknown raises a TypeError.

        def __len__(self) -> int: ...

    # Computing

    @overload
    def map(self, fn: Callable[[T_co], U]) -> IterDataPipe[U]: ...
    @overload
    def map(
        self, fn: Callable[..., object], input_col: Fields, output_col: Fields = None, **kwargs: Any
    ) -> IterDataPipe[Any]: ...
    @overload
    def map(self, fn: Callable[Concatenate[T_co, ...], U], **kwargs: Any) -> IterDataPipe[U]: ...
    def map(
        self,
        fn: Callable[..., U],
        input_col: Fields = None,
        output_col: Fields = None,
        *,
        fn_args: Sequence[object] = (),
        fn_kwargs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> IterDataPipe[U]:
        """Call `fn` on each item, with any further arguments after it.

        With `input_col`, it gets that field, or those fields. Its result replaces them, or goes to `output_col`.

        >>> list(IterableWrapper([("a", 1), ("b", 2)]).map(str.upper, input_col=0))
        [('A', 1), ('B', 2)]
        """
        return pipes.Mapper(self, fn, input_col, output_col, fn_args=fn_args, fn_kwargs=fn_kwargs, **kwargs)

    @overload
    def filter(self, filter_fn: Callable[[T_co], object]) -> IterDataPipe[T_co]: ...
    @overload
    def filter(self, filter_fn: Callable[..., object], input_col: Fields) -> IterDataPipe[T_co]: ...
    def filter(self, filter_fn: Callable[..., object], input_col: Fields = None) -> IterDataPipe[T_co]:
        """Keep the items for which `filter_fn` is true."""
        return pipes.Filter(self, filter_fn, input_col)

    @overload
    def flatmap(self, fn: Callable[[T_co], Iterable[U]]) -> IterDataPipe[U]: ...
    @overload
    def flatmap(self, fn: Callable[..., Iterable[U]], input_col: Fields) -> IterDataPipe[U]: ...
    @overload
    def flatmap(self, fn: None = None, input_col: Fields = None) -> IterDataPipe[Any]: ...
    def flatmap(self, fn: Callable[..., Iterable[U]] | None = None, input_col: Fields = None) -> IterDataPipe[U]:
        """Each of the items that `fn` makes of an item.

        >>> list(IterableWrapper(["a b", "c"]).flatmap(str.split))
        ['a', 'b', 'c']
        """
        return pipes.FlatMapper(self, fn, input_col)

    def map_batches(
        self, fn: Callable[[list[Any]], Iterable[U]], batch_size: int, input_col: Fields = None
    ) -> IterDataPipe[U]:
        """Call `fn` on lists of `batch_size` items, and give its results one by one."""
        return pipes.BatchMapper(self, fn, batch_size, input_col)

    def collate(
        self, conversion: Callable[..., object] = default_collate, collate_fn: Callable[[T_co], object] | None = None
    ) -> IterDataPipe[Any]:
        """Make each batch into tensors."""
        return pipes.Collator(self, conversion, collate_fn)

    def enumerate(self, starting_index: int = 0) -> IterDataPipe[tuple[int, T_co]]:
        """Pairs of a number and an item."""
        return pipes.Enumerator(self, starting_index)

    # Selecting

    def shuffle(self, *, buffer_size: int = 10000, unbatch_level: int = 0) -> IterDataPipe[T_co]:
        """Shuffle each `buffer_size` items among themselves, anew in each epoch."""
        return pipes.Shuffler(self, buffer_size=buffer_size, unbatch_level=unbatch_level)

    def header(self, limit: int | None = 10) -> IterDataPipe[T_co]:
        """The first `limit` items."""
        return pipes.Header(self, limit)

    def cycle(self, count: int | None = None) -> IterDataPipe[T_co]:
        """All the items `count` times, or without end."""
        return pipes.Cycler(self, count)

    def set_length(self, length: int) -> IterDataPipe[T_co]:
        """State what `len` gives. The items stay as they are."""
        return pipes.LengthSetter(self, length)

    @overload
    def random_split(
        self, weights: Mapping[K, float], seed: Seed, total_length: int | None = None
    ) -> list[IterDataPipe[T_co]]: ...
    @overload
    def random_split(
        self, weights: Mapping[K, float], seed: Seed, total_length: int | None = None, target: K = ...
    ) -> IterDataPipe[T_co]: ...
    def random_split(
        self, weights: Mapping[K, float], seed: Seed, total_length: int | None = None, target: K | None = None
    ) -> object:
        """One pipe for each key of `weights`, or that of `target`. They share no item, in any epoch.

        >>> train, valid = pipe.random_split({"train": 0.9, "valid": 0.1}, seed=0)
        """
        return pipes.RandomSplitter(self, weights, seed, total_length, target)

    # Grouping

    @overload
    def batch(self, batch_size: int, drop_last: bool = False) -> IterDataPipe[DataChunk[T_co]]: ...
    @overload
    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Callable[[list[T_co]], U] = ...
    ) -> IterDataPipe[U]: ...
    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Callable[[list[T_co]], object] = DataChunk
    ) -> IterDataPipe[object]:
        """Lists of `batch_size` items. The last may be shorter, unless `drop_last` leaves it out.

        >>> list(IterableWrapper(range(5)).batch(2))
        [[0, 1], [2, 3], [4]]
        """
        return pipes.Batcher(self, batch_size, drop_last, wrapper_class)

    @overload
    def unbatch(self: IterDataPipe[Sequence[U]]) -> IterDataPipe[U]: ...
    @overload
    def unbatch(self, unbatch_level: int = 1) -> IterDataPipe[Any]: ...
    def unbatch(self, unbatch_level: int = 1) -> IterDataPipe[object]:
        """Undo this many levels of lists, or all with -1."""
        return pipes.UnBatcher(self, unbatch_level)

    def groupby(
        self,
        group_key_fn: Callable[[T_co], Hashable],
        *,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
    ) -> IterDataPipe[Any]:
        """Lists of the items that have the same key, or with `keep_key`, pairs of a key and such a list.

        A group is given when it reaches `group_size`. If `buffer_size` items wait, the largest group is given.

        >>> list(IterableWrapper(range(5)).groupby(lambda n: n % 2))
        [[0, 2, 4], [1, 3]]
        """
        return pipes.Grouper(
            self,
            group_key_fn,
            keep_key=keep_key,
            buffer_size=buffer_size,
            group_size=group_size,
            guaranteed_group_size=guaranteed_group_size,
            drop_remaining=drop_remaining,
        )

    def bucketbatch(
        self,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[DataChunk[T_co]], Iterable[T_co]] | None = None,
        use_in_batch_shuffle: bool = True,
    ) -> IterDataPipe[DataChunk[T_co]]:
        """Batches from buckets of `batch_num` batches. `sort_key` takes a bucket, and returns it sorted."""
        return pipes.BucketBatcher(self, batch_size, drop_last, batch_num, bucket_num, sort_key, use_in_batch_shuffle)

    def max_token_bucketize(
        self,
        max_token_count: int,
        len_fn: Callable[[Any], int] = len,
        min_len: int = 0,
        max_len: int | None = None,
        buffer_size: int = 1000,
        include_padding: bool = False,
    ) -> IterDataPipe[DataChunk[T_co]]:
        """Batches of items of like length, up to a total. Items outside `min_len` and `max_len` are left out."""
        return pipes.MaxTokenBucketizer(self, max_token_count, len_fn, min_len, max_len, buffer_size, include_padding)

    # Combining

    def concat(self, *datapipes: Iterable[U]) -> IterDataPipe[T_co | U]:
        """This pipe's items, and then those of the others."""
        return pipes.Concater(self, *datapipes)

    @overload
    def zip(self, other: Iterable[U], /) -> IterDataPipe[tuple[T_co, U]]: ...
    @overload
    def zip(self, *datapipes: Iterable[object]) -> IterDataPipe[tuple[Any, ...]]: ...
    def zip(self, *datapipes: Iterable[object]) -> IterDataPipe[tuple[object, ...]]:
        """Tuples with an item of each pipe, until one ends."""
        return pipes.Zipper(self, *datapipes)

    def mux(self, *datapipes: Iterable[U]) -> IterDataPipe[T_co | U]:
        """An item of each pipe in turn, for as many whole rounds as there are."""
        return pipes.Multiplexer(self, *datapipes)

    def zip_with_iter(
        self,
        ref_datapipe: Iterable[U],
        key_fn: Callable[[T_co], Hashable],
        ref_key_fn: Callable[[U], Hashable] | None = None,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        merge_fn: Callable[[T_co, U], object] | None = None,
    ) -> IterDataPipe[Any]:
        """Pair each item with the one of `ref_datapipe` that has the same key."""
        return pipes.IterKeyZipper(self, ref_datapipe, key_fn, ref_key_fn, keep_key, buffer_size, merge_fn)

    def fork(
        self, num_instances: int, buffer_size: int = 1000, copy: Literal["shallow", "deep"] | None = None
    ) -> list[IterDataPipe[T_co]]:
        """A list of pipes that each give all the items. One may be ahead of another by `buffer_size` items.

        As in torch, `fork(1)` gives the pipe itself, not a list.
        """
        return pipes.Forker(self, num_instances, buffer_size, copy)

    def demux(
        self,
        num_instances: int,
        classifier_fn: Callable[[T_co], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> list[IterDataPipe[T_co]]:
        """A list of pipes. Each item goes to the one that `classifier_fn` names, and `buffer_size` may wait.

        >>> evens, odds = IterableWrapper(range(10)).demux(2, lambda n: n % 2)
        """
        return pipes.Demultiplexer(self, num_instances, classifier_fn, drop_none, buffer_size)

    # Files

    def list_files(
        self: IterDataPipe[Path],
        masks: str | Sequence[str] = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
    ) -> IterDataPipe[str]:
        """The files in each folder whose names match one of the `masks`, sorted."""
        return pipes.FileLister(
            self, masks, recursive=recursive, abspath=abspath, non_deterministic=non_deterministic, length=length
        )

    def open_files(
        self: IterDataPipe[Path], mode: str = "r", encoding: str | None = None, length: int = -1
    ) -> IterDataPipe[NamedFile]:
        """Pairs of a path and its file, which opens when it is first used."""
        return pipes.FileOpener(self, mode, encoding, length)

    def list_files_by_fsspec(
        self: IterDataPipe[Path], masks: str | Sequence[str] = "", **kwargs: object
    ) -> IterDataPipe[str]:
        """The entries at each URL, sorted. `kwargs` are the file system's."""
        return pipes.FSSpecFileLister(self, masks, **kwargs)

    def open_files_by_fsspec(
        self: IterDataPipe[str],
        mode: str = "r",
        *,
        kwargs_for_open: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> IterDataPipe[NamedFile]:
        """Pairs of a URL and its file. `kwargs` are the file system's."""
        return pipes.FSSpecFileOpener(self, mode, kwargs_for_open=kwargs_for_open, **kwargs)

    def read_from_http(
        self: IterDataPipe[str], timeout: float | None = None, skip_on_error: bool = False, **kwargs: object
    ) -> IterDataPipe[NamedBinary]:
        """Pairs of a URL and its binary file, with retries. `kwargs` may be `headers`, `auth` and `verify`."""
        return pipes.HttpReader(self, timeout, skip_on_error, **kwargs)

    def read_from_stream(self: IterDataPipe[NamedFile], chunk: int | None = None) -> IterDataPipe[tuple[str, Any]]:
        """Pairs of a name and the file's content, whole or in pieces of `chunk`."""
        return pipes.StreamReader(self, chunk)

    def readlines(
        self: IterDataPipe[NamedFile],
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = True,
    ) -> IterDataPipe[Any]:
        """Pairs of a file's name and a line. Those of a binary file are bytes, unless `decode`."""
        return pipes.LineReader(
            self,
            skip_lines=skip_lines,
            strip_newline=strip_newline,
            decode=decode,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
        )

    def parse_csv(
        self: IterDataPipe[NamedFile],
        *,
        skip_lines: int = 0,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = False,
        as_tuple: bool = False,
        **fmtparams: Any,
    ) -> IterDataPipe[Any]:
        """Each row as a list of strings. `fmtparams` are those of `csv.reader`."""
        return pipes.CSVParser(
            self,
            skip_lines=skip_lines,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
            as_tuple=as_tuple,
            **fmtparams,
        )

    def parse_csv_as_dict(
        self: IterDataPipe[NamedFile],
        *,
        skip_lines: int = 0,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = False,
        **fmtparams: Any,
    ) -> IterDataPipe[Any]:
        """Each row as a dict, by the header. `fmtparams` are those of `csv.DictReader`."""
        return pipes.CSVDictParser(
            self, skip_lines=skip_lines, encoding=encoding, errors=errors, return_path=return_path, **fmtparams
        )

    def parse_json_files(self: IterDataPipe[NamedFile], **kwargs: object) -> IterDataPipe[tuple[str, Any]]:
        """Pairs of a file's name and its value. `kwargs` are those of `json.loads`."""
        return pipes.JsonParser(self, **kwargs)

    def load_from_tar(self: IterDataPipe[NamedFile], mode: str = "r:*", length: int = -1) -> IterDataPipe[NamedBinary]:
        """Pairs of a path under the archive's, and that member as a binary file."""
        return pipes.TarArchiveLoader(self, mode, length)

    def load_from_zip(self: IterDataPipe[NamedFile], length: int = -1) -> IterDataPipe[NamedBinary]:
        """Pairs of a path under the archive's, and that member as a binary file."""
        return pipes.ZipArchiveLoader(self, length)

    def decompress(self: IterDataPipe[NamedFile], file_type: str | None = None) -> IterDataPipe[tuple[str, Any]]:
        """Open each binary file through gzip, lzma, bzip2, tar or zip. By default its name says which."""
        return pipes.Decompressor(self, file_type)

    def webdataset(self: IterDataPipe[tuple[str, object]]) -> IterDataPipe[dict[str, Any]]:
        """One dict for each run of pairs whose names agree up to the first dot, by extension and with `__key__`."""
        return pipes.WebDataset(self)

    # Running

    def sharding_filter(self) -> IterDataPipe[T_co]:
        """In a loader, keep this rank's share of the items. Workers need no filter."""
        return pipes.ShardingFilter(self)

    def fullsync(self, timeout: float = 1800) -> IterDataPipe[T_co]:
        """End on all ranks when the first runs out."""
        return pipes.FullSync(self, timeout)

    def prefetch(self, buffer_size: int = 10) -> IterDataPipe[T_co]:
        """Make at least `buffer_size` items ahead, on a thread, unless a loader's workers do."""
        return pipes.Prefetcher(self, buffer_size)

    def in_memory_cache(self, size: float | None = None) -> IterDataPipe[T_co]:
        """Keep the first epoch's items for the later ones, up to `size` MB."""
        return pipes.InMemoryCacheHolder(self, size)

    def to_map_datapipe(
        self, key_value_fn: Callable[[T_co], tuple[Hashable, object]] | None = None
    ) -> MapDataPipe[Any]:
        """Hold (key, value) pairs in memory, to be read by key."""
        from feedline.datapipes.map import IterToMapConverter

        return IterToMapConverter(self, key_value_fn)
