"""Folders of images or sounds, labelled by their folders' names or described by metadata files."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Unpack

import pyarrow as pa

from feedline.datasets._build.writer import Build, Caching, materialise
from feedline.datasets._formats.encoding import Block
from feedline.datasets._formats.media import embed
from feedline.datasets._io.reading import BUILDERS, read_files
from feedline.datasets._table.table import Table
from feedline.datasets.features import MEDIA, Audio, ClassLabel, Features, Image, List
from feedline.storage.files import AUDIO, IMAGES, DataFile

EXTENSIONS = {"imagefolder": IMAGES, "audiofolder": AUDIO}
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_BLOCK_FILES = 256


def is_metadata(file: DataFile) -> bool:
    return os.path.basename(str(file)).lower() in _METADATA


def _cell(file: DataFile) -> dict[str, str | None]:
    return {"bytes": None, "path": str(file)}


@dataclass
class MediaFolder:
    builder: str
    drop_labels: bool | None = None
    drop_metadata: bool | None = None

    @property
    def column(self) -> tuple[str, Image | Audio]:
        return ("image", Image()) if self.builder == "imagefolder" else ("audio", Audio())

    def media(self, files: Sequence[DataFile]) -> list[DataFile]:
        return [file for file in files if file.extension in EXTENSIONS[self.builder]]

    def classes(self, splits: Mapping[str, Sequence[DataFile]]) -> ClassLabel | None:
        """The classes of all the splits together, so that a class has one number even if some split lacks it."""
        folders = {os.path.dirname(str(file)) for files in splits.values() for file in self.media(files)}
        names = {os.path.basename(folder) for folder in folders}
        # Folders that only tell the splits apart are not classes.
        several = any(len({os.path.dirname(str(file)) for file in self.media(files)}) > 1 for files in splits.values())
        wanted = (
            several and len({folder.count("/") for folder in folders}) == 1
            if self.drop_labels is None
            else not self.drop_labels
        )
        return ClassLabel(names=sorted(names)) if wanted else None

    def _labelled(self, files: Sequence[DataFile], classes: ClassLabel | None) -> Iterator[Block]:
        name, feature = self.column
        columns = {name: pa.array(list(map(_cell, files)), MEDIA)}
        features = Features({name: feature})
        if classes is not None:
            columns["label"] = pa.array(classes.str2int(os.path.basename(os.path.dirname(str(f))) for f in files))
            features["label"] = classes
        yield Block(pa.table(columns), features)

    def _described(self, metadata: DataFile, files: Mapping[str, DataFile]) -> Iterator[Block]:
        table = read_files(BUILDERS[metadata.extension], [metadata], {}, None, in_memory=True)
        links = {
            n: n.lower().removesuffix("s") for n in table.views if n.lower().removesuffix("s").endswith("file_name")
        }
        if not links:
            raise ValueError(f"{metadata} has no file_name column. Its columns are {list(table.views)}.")

        def find(name: str | list[str] | None) -> object:
            if not isinstance(name, str):
                return name and list(map(find, name))
            relative = posixpath.normpath(name.strip().replace("\\", "/"))
            path = posixpath.join(os.path.dirname(str(metadata)), relative)
            path = path if path in files else posixpath.normpath(path)
            if path not in files:
                raise FileNotFoundError(f"{metadata} names {name!r}, which is not among the files of its split.")
            return _cell(files[path])

        for rows in table.spans():
            columns, features = {}, Features()
            for name, column in zip(table.views, table.arrow(rows).columns, strict=True):
                feature = table.features[name]
                if name in links:
                    name = links[name].removesuffix("file_name").rstrip("_") or self.column[0]
                    many = isinstance(feature, List)
                    feature = List(self.column[1]) if many else self.column[1]
                    column = pa.array(list(map(find, column.to_pylist())), pa.list_(MEDIA) if many else MEDIA)
                columns[name], features[name] = column, feature
            yield Block(pa.table(columns), features, str(metadata), rows.start)

    def read(
        self, files: Sequence[DataFile], classes: ClassLabel | None, linked: bool, **caching: Unpack[Caching]
    ) -> Table:
        """Files that are distant or in an archive are copied into the table, unless it is to stay `linked` to them."""
        media = self.media(files)
        if not media:
            raise FileNotFoundError(
                f"No file ends in {', '.join(sorted(EXTENSIONS[self.builder]))}. The first is {files[0]}."
            )
        described = [] if self.drop_metadata else list(filter(is_metadata, files))
        by_name = {str(file): file for file in media}

        def blocks() -> Iterator[Block]:
            if not described:
                yield from self._labelled(media, classes)
            for metadata in described:
                yield from self._described(metadata, by_name)

        table = materialise(lambda: Build(blocks()), None, in_memory=True)[0]
        if linked or all(file.is_plain for file in media):
            return table

        def embedded() -> Iterator[Block]:
            for rows in table.spans(_BLOCK_FILES):
                columns = {
                    n: embed(v.column(rows).combine_chunks(), table.features[n], by_name)
                    for n, v in table.views.items()
                }
                yield Block(pa.table(columns), table.features)

        return materialise(
            lambda: Build(embedded()), [table.fingerprint(), [file.version() for file in media]], **caching
        )[0]
