"""What the columns of a dataset hold. Names, arguments and the JSON form are those of Hugging Face `datasets`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeAlias, overload

import pyarrow as pa

from feedline.core.deferred import is_instance
from feedline.storage.types import is_list, plain

Description = dict[str, Any]  # A feature as JSON. Its keys depend on its `_type`.
MEDIA = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_NAMES = {
    "halffloat": "float16",
    "float": "float32",
    "double": "float64",
    "date32[day]": "date32",
    "date64[ms]": "date64",
}


@functools.lru_cache
def _arrow_type(dtype: str) -> pa.DataType:
    if match := re.fullmatch(r"timestamp\[(\w+)(?:,\s*tz=(.+))?\]", dtype):
        return pa.timestamp(match[1], match[2])
    if match := re.fullmatch(r"(decimal\d+)\((\d+),\s*(-?\d+)\)", dtype):
        return getattr(pa, match[1])(int(match[2]), int(match[3]))
    try:
        return pa.type_for_alias(dtype)
    except ValueError:
        raise ValueError(f"{dtype!r} is not an Arrow type. Some are int64, float32, string and timestamp[s].") from None


@dataclass(repr=False)
class Value:
    """A single value of an Arrow type, given by name or as the type itself."""

    dtype: str | pa.DataType
    id: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        self.pa_type = self.dtype if isinstance(self.dtype, pa.DataType) else _arrow_type(self.dtype)
        name = str(self.pa_type)
        self.dtype = _NAMES.get(name, name)

    def __deepcopy__(self, memo: object) -> Value:
        return dataclasses.replace(self, dtype=self.pa_type)

    def __repr__(self) -> str:
        return f"Value({self.dtype!r})"


@dataclass(init=False)
class ClassLabel:
    """A class, stored as its number. -1 stands for no label.

    >>> ClassLabel(names=["no", "yes"]).str2int("yes")
    1
    """

    names: list[str]
    pa_type: ClassVar[pa.DataType] = pa.int64()
    dtype: ClassVar[str] = "int64"

    def __init__(
        self,
        num_classes: int | None = None,
        names: Iterable[object] | None = None,
        names_file: str | None = None,
        id: str | None = None,
    ) -> None:
        if names_file is not None:
            names = [line.strip() for line in Path(names_file).read_text("utf-8-sig").splitlines() if line.strip()]
        if names is None and num_classes is None:
            raise ValueError("ClassLabel needs names, names_file or num_classes.")
        self.names = [str(name) for name in (range(num_classes or 0) if names is None else names)]
        self.num_classes, self.id = len(self.names), id
        self._numbers = {name: number for number, name in enumerate(self.names)}
        if len(self._numbers) < self.num_classes or num_classes not in (None, self.num_classes):
            raise ValueError(f"ClassLabel needs {num_classes or 'all'} different names, not {self.names}.")

    @overload
    def str2int(self, values: str) -> int: ...  # type: ignore[overload-overlap]
    @overload
    def str2int(self, values: Iterable[str]) -> list[int]: ...
    def str2int(self, values: str | Iterable[str]) -> int | list[int]:
        """The number of a class, or a list of them for several names."""
        if not isinstance(values, str):
            return [self.str2int(str(value)) for value in values]
        number = self._numbers.get(values, self._numbers.get(values.strip()))
        if number is None and not (re.fullmatch(r"-?\d+", values) and -1 <= int(values) < self.num_classes):
            raise ValueError(f"{values!r} is not one of the classes {self.names[:20]}")
        return int(values) if number is None else number

    @overload
    def int2str(self, values: int) -> str: ...
    @overload
    def int2str(self, values: Iterable[int]) -> list[str]: ...
    def int2str(self, values: Any) -> str | list[str]:
        """The name of a class, or a list of them for several numbers."""
        if isinstance(values, Iterable) and getattr(values, "ndim", None) != 0:
            return [self.int2str(value) for value in values]
        if not 0 <= values < self.num_classes:
            raise ValueError(f"{values} is not the number of one of the {self.num_classes} classes")
        return self.names[int(values)]


@dataclass(repr=False)
class List:
    """A list of `feature`, of any length or of a fixed one."""

    feature: Feature
    length: int = -1
    id: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        self.feature = _normalised(self.feature)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.feature!r}{'' if self.length < 0 else f', length={self.length}'})"


class LargeList(List):
    """A list with 64-bit offsets."""


class _SequenceType(type):
    def __call__(cls, feature: Feature, length: int = -1, id: str | None = None) -> Feature:
        if isinstance(feature, Mapping):
            return {name: List(inner, length) for name, inner in feature.items()}
        return List(feature, length, id)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, List)


class Sequence(List, metaclass=_SequenceType):
    """The older name of `List`. Given a dict, it makes a dict of lists."""


@dataclass
class ArrayND:
    """An array of a fixed shape. The first size may be None, for any."""

    shape: tuple[int | None, ...]
    dtype: str
    id: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.shape, dimensions = tuple(self.shape), int(type(self).__name__[-2])
        if len(self.shape) != dimensions or None in self.shape[1:]:
            raise ValueError(
                f"{type(self).__name__} needs {dimensions} sizes, of which only the first may be None: {self.shape}"
            )

    def as_lists(self) -> List:
        feature = List(Value(self.dtype))
        for _ in self.shape[1:]:
            feature = List(feature)
        return feature


class Array2D(ArrayND):
    """An array of two dimensions, such as `Array2D((4, 4), "float32")`."""


class Array3D(ArrayND):
    """An array of three dimensions, such as `Array3D((4, 4, 4), "float32")`."""


class Array4D(ArrayND):
    """An array of four dimensions, such as `Array4D((4, 4, 4, 4), "float32")`."""


class Array5D(ArrayND):
    """An array of five dimensions, such as `Array5D((4, 4, 4, 4, 4), "float32")`."""


@dataclass
class Image:
    """An encoded image, or the path of one. It is decoded when it is read, and converted to `mode` if there is one."""

    mode: str | None = None
    decode: bool = True
    id: str | None = field(default=None, compare=False, repr=False)


@dataclass
class Audio:
    """An encoded sound, or the path of one. It is decoded when it is read, in mono unless `num_channels` says more."""

    sampling_rate: int | None = None
    decode: bool = True
    num_channels: int | None = None
    stream_index: int | None = None
    id: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.stream_index:
            raise ValueError("Audio reads files with one stream, so it has no stream_index.")


@dataclass
class Opaque:
    """A feature of `datasets` that we do not decode, such as Video.

    It is read as it is stored, and saved as it came.
    """

    description: Description
    stored: Feature


@dataclass(frozen=True)
class Objects:
    """In a stream: whatever user code has made, kept as it is."""


# A mapping is a struct, with a feature for each field.
Feature: TypeAlias = Value | ClassLabel | List | ArrayND | Image | Audio | Opaque | Objects | Mapping[str, "Feature"]


def _normalised(feature: object) -> Feature:
    """Our feature for any way of writing one, which includes `[feature]` and the classes of `datasets`."""
    if type(feature) is Value:  # Of hundreds of columns, most are.
        return feature
    if isinstance(feature, Mapping):
        return {name: _normalised(inner) for name, inner in feature.items()}
    if isinstance(feature, list | tuple) and len(feature) == 1:
        return List(feature[0])
    if is_instance(feature, "datasets.features", type(feature).__name__):
        return from_json(sys.modules["datasets"].Features({"it": feature}).to_dict()["it"])
    if not isinstance(feature, Value | ClassLabel | List | ArrayND | Image | Audio | Opaque):
        raise TypeError(f"{feature!r} is not a feature. For a plain type, write Value('int64').")
    return feature


def storage_type(feature: Feature, marked: bool = False) -> pa.DataType:
    """The Arrow type that holds a feature.

    With `marked`, arrays carry the field metadata by which `datasets` knows them.
    """
    if type(feature) is Value:
        return feature.pa_type
    if isinstance(feature, Mapping):
        return pa.struct([_field(name, inner, marked) for name, inner in feature.items()])
    if isinstance(feature, List):
        item = _field("item", feature.feature, marked)
        return pa.large_list(item) if isinstance(feature, LargeList) else pa.list_(item, feature.length)
    if isinstance(feature, ArrayND | Opaque):
        return storage_type(feature.as_lists() if isinstance(feature, ArrayND) else feature.stored)
    assert not isinstance(feature, Objects), "Python objects have no Arrow type."
    return MEDIA if isinstance(feature, Image | Audio) else feature.pa_type


def _field(name: str, feature: Feature, marked: bool) -> pa.Field:
    metadata = None
    if marked and isinstance(feature, ArrayND):  # Registering the extension would collide with `import datasets`.
        extension = f"datasets.features.features.{type(feature).__name__}ExtensionType"
        metadata = {
            "ARROW:extension:name": extension,
            "ARROW:extension:metadata": json.dumps([feature.shape, feature.dtype]),
        }
    return pa.field(name, storage_type(feature, marked), metadata=metadata)


def from_type(kind: pa.DataType, known: Feature | None = None) -> Feature:
    """The feature for a plain Arrow type. Any part of `known` that is stored as that type is kept."""
    if known is not None and not isinstance(known, Opaque) and storage_type(known) == kind:
        return known
    if isinstance(known, Image | Audio) and pa.types.is_struct(kind) and {f.name for f in kind} == {"bytes", "path"}:
        return known
    if isinstance(known, Opaque):
        return Opaque(known.description, from_type(kind))
    if pa.types.is_struct(kind):
        return {f.name: from_type(f.type, known.get(f.name) if isinstance(known, Mapping) else None) for f in kind}
    if is_list(kind):
        item = from_type(kind.value_type, known.feature if isinstance(known, List) else None)
        return LargeList(item) if pa.types.is_large_list(kind) else List(item, getattr(kind, "list_size", -1))
    return Value(kind)


def to_json(feature: Feature) -> Description:
    if type(feature) is Value:
        return {"dtype": feature.dtype, "_type": "Value"}
    if isinstance(feature, Mapping):
        return {name: to_json(inner) for name, inner in feature.items()}
    if isinstance(feature, Opaque):
        return feature.description
    settings = {f.name: getattr(feature, f.name) for f in dataclasses.fields(feature) if f.name != "id"}
    usual = {f.name: f.default for f in dataclasses.fields(feature)}
    settings = {name: value for name, value in settings.items() if name == "feature" or value != usual[name]}
    if isinstance(feature, List):
        settings["feature"] = to_json(feature.feature)
    return settings | {"_type": type(feature).__name__}


_CLASSES = {
    kind.__name__: kind
    for kind in (Value, ClassLabel, List, LargeList, Sequence, Image, Audio, *ArrayND.__subclasses__())
}


def from_json(description: Mapping[str, Any] | list[Description]) -> Feature:
    if isinstance(description, list):
        return List(from_json(description[0]))
    if not isinstance(description.get("_type"), str):
        return {name: from_json(inner) for name, inner in description.items()}
    kind = _CLASSES.get(description["_type"])
    if kind is None:
        return Opaque(dict(description), Value("null"))
    names = ("feature", "length") if kind is Sequence else [f.name for f in dataclasses.fields(kind)]
    settings = {
        name: from_json(value) if name == "feature" else value for name, value in description.items() if name in names
    }
    try:
        return kind(**settings)
    except ValueError:  # A type that has no name to parse. The Arrow schema has it.
        return Value("null")


def contains(feature: Feature, kinds: type | tuple[type, ...]) -> bool:
    if isinstance(feature, Mapping):
        return any(contains(inner, kinds) for inner in feature.values())
    return contains(feature.feature, kinds) if isinstance(feature, List) else isinstance(feature, kinds)


def is_media(feature: Feature) -> bool:
    """Whether there is an image or a sound anywhere inside."""
    return type(feature) is not Value and contains(feature, (Image, Audio))


def decoding(feature: Feature, enable: bool) -> Feature:
    """The same feature, with `decode` set to `enable` in each image and sound."""
    if isinstance(feature, Mapping):
        return {name: decoding(inner, enable) for name, inner in feature.items()}
    if isinstance(feature, List):
        return dataclasses.replace(feature, feature=decoding(feature.feature, enable))
    return dataclasses.replace(feature, decode=enable) if isinstance(feature, Image | Audio) else feature


class Features(dict[str, Feature]):
    """The feature of each column. A dict of features is a struct.

    >>> Features({"tokens": List(Value("int32")), "label": ClassLabel(names=["no", "yes"])})
    """

    def __init__(self, features: Mapping[str, object] | Iterable[tuple[str, object]] = (), /, **more: object) -> None:
        super().__init__({name: _normalised(feature) for name, feature in dict(features, **more).items()})

    def __setitem__(self, name: str, feature: Feature) -> None:
        super().__setitem__(name, _normalised(feature))

    @property
    def type(self) -> pa.DataType:
        return storage_type(self)

    @property
    def arrow_schema(self) -> pa.Schema:
        """The schema that `datasets` writes in files, with the features in its metadata."""
        return pa.schema(
            storage_type(self, marked=True), {"huggingface": json.dumps({"info": {"features": to_json(self)}})}
        )

    @classmethod
    def from_arrow_schema(cls, schema: pa.Schema, known: Mapping[str, Feature] | None = None) -> Features:
        """The features of these columns. Those that are `known`, or that the schema describes, are kept if they fit."""
        if len(set(schema.names)) < len(schema.names):
            raise ValueError(f"Two columns have the same name: {schema.names}")
        if known is None:
            described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
            known = {name: from_json(inner) for name, inner in (described or {}).items()}
        return cls({f.name: from_type(plain(f.type), known.get(f.name)) for f in schema})

    def to_dict(self) -> Description:
        """The features as JSON, in the form that `datasets` saves."""
        return to_json(self)

    @classmethod
    def from_dict(cls, description: Description) -> Features:
        """The reverse of `to_dict`."""
        return cls({name: from_json(inner) for name, inner in description.items()})

    def copy(self) -> Features:
        return copy.deepcopy(self)
