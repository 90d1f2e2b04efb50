"""Pipes that are read in order. Each is described at its functional form, which is a method of `IterDataPipe`."""

from feedline.datapipes.iter.archives import Decompressor, TarArchiveLoader, WebDataset, ZipArchiveLoader
from feedline.datapipes.iter.base import IterDataPipe
from feedline.datapipes.iter.combining import (
    Concater,
    Demultiplexer,
    Forker,
    IterKeyZipper,
    Multiplexer,
    SampleMultiplexer,
    Zipper,
)
from feedline.datapipes.iter.grouping import Batcher, BucketBatcher, Grouper, MaxTokenBucketizer, UnBatcher
from feedline.datapipes.iter.mapping import BatchMapper, Collator, Enumerator, Filter, FlatMapper, Mapper
from feedline.datapipes.iter.parsers import CSVDictParser, CSVParser, JsonParser, LineReader, StreamReader
from feedline.datapipes.iter.running import FullSync, InMemoryCacheHolder, Prefetcher, ShardingFilter
from feedline.datapipes.iter.selecting import Cycler, Header, LengthSetter, RandomSplitter, Shuffler
from feedline.datapipes.iter.sources import (
    FileLister,
    FileOpener,
    FSSpecFileLister,
    FSSpecFileOpener,
    HttpReader,
    IterableWrapper,
)

__all__ = [
    "BatchMapper", "Batcher", "BucketBatcher", "CSVDictParser", "CSVParser", "Collator", "Concater", "Cycler",
    "Decompressor", "Demultiplexer", "Enumerator", "FSSpecFileLister", "FSSpecFileOpener", "FileLister", "FileOpener",
    "Filter", "FlatMapper", "Forker", "FullSync", "Grouper", "Header", "HttpReader", "InMemoryCacheHolder",
    "IterDataPipe", "IterKeyZipper", "IterableWrapper", "JsonParser", "LengthSetter", "LineReader", "Mapper",
    "MaxTokenBucketizer", "Multiplexer", "Prefetcher", "RandomSplitter", "SampleMultiplexer", "ShardingFilter",
    "Shuffler", "StreamReader", "TarArchiveLoader", "UnBatcher", "WebDataset", "ZipArchiveLoader", "Zipper",
]  # fmt: skip


def __getattr__(name: str) -> type[IterDataPipe[object]]:
    if name == "MapToIterConverter":  # torchdata has it here.
        from feedline.datapipes.map import MapToIterConverter

        return MapToIterConverter
    raise AttributeError(f"module 'feedline.datapipes.iter' has no attribute {name!r}")
