"""The front matter of a dataset's README, which lists its configurations and their files."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import yaml

from feedline.datasets._types import DataFiles
from feedline.datasets.features import (
    ClassLabel,
    Feature,
    Features,
    LargeList,
    List,
    Opaque,
    Sequence,
    Value,
    from_json,
    to_json,
)

_FRONT = re.compile(r"\A\ufeff?\s*---\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)
Entry = dict[str, Any]  # A mapping in the YAML, which anyone may have written.
_LISTS: dict[str, type[List]] = {"list": List, "large_list": LargeList, "sequence": Sequence}


@dataclasses.dataclass
class Card:
    data: Entry
    body: str

    @classmethod
    def parse(cls, text: str) -> Card:
        match = _FRONT.match(text)
        try:
            data = yaml.safe_load(match[1]) if match else None
        except yaml.YAMLError as error:
            raise ValueError(f"The front matter of README.md is not valid YAML: {error}") from None
        return cls(data, text[match.end() :]) if match and isinstance(data, dict) else cls({}, text)

    def __str__(self) -> str:
        return f"---\n{yaml.safe_dump(self.data, sort_keys=False, allow_unicode=True)}---\n{self.body}"

    def entries(self, key: str) -> dict[str, Entry]:
        """Those of `configs` or `dataset_info`, by the name of their configuration."""
        listed = self.data.get(key) or []
        entries = [entry for entry in ([listed] if isinstance(listed, dict) else listed) if isinstance(entry, dict)]
        return {str(entry.get("config_name", "default")): entry for entry in entries}

    def config(self, name: str | None, where: str) -> tuple[str, Entry]:
        """The one that is named, or else the default."""
        configs = self.entries("configs") or {"default": {}}
        marked = [key for key, entry in configs.items() if entry.get("default")]
        chosen = name or next(iter(marked), "default" if len(configs) > 1 else next(iter(configs)))
        if chosen not in configs:
            problem = f"has no configuration {name!r}" if name else "needs the name of a configuration"
            raise ValueError(f"{where} {problem}. It has {list(configs)}.")
        return chosen, configs[chosen]

    def features(self, name: str) -> Features | None:
        """The features that are declared for a configuration.

        It is None if one is of a kind that we lack, and the types in the files then hold.
        """
        try:
            parsed = _parse(self.entries("dataset_info")[name]["features"])
            return Features(parsed) if isinstance(parsed, Mapping) else None
        except (KeyError, ValueError, TypeError):
            return None


def files_of(config: Entry) -> DataFiles | None:
    """Its `data_files`, in the form that `load_dataset` takes."""
    listed = config.get("data_files")
    by_split = isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)
    return {str(entry["split"]): entry["path"] for entry in listed or ()} if by_split else listed


def _parse(described: str | Entry | list[Entry]) -> Feature:
    if isinstance(described, list):
        return {str(column["name"]): _parse(column) for column in described}
    if isinstance(described, str) and described not in ("image", "audio"):
        return Value(described)
    entry: Entry = {described: {}} if isinstance(described, str) else dict(described)
    entry.pop("name", None)
    length = {"length": entry.pop("length")} if "length" in entry else {}
    [(key, inner)] = entry.items()
    if key in ("dtype", "struct"):
        return _parse(inner)
    if key in _LISTS:
        return _LISTS[key](_parse(inner), **length)
    if key == "class_label" and isinstance(names := inner.get("names"), dict):
        inner = {"names": [names[number] for number in sorted(names, key=int)]}
    feature = from_json({**inner, "_type": key.title().replace("_", "")})
    if isinstance(feature, Opaque):
        raise ValueError(key)
    return feature


def _describe(feature: Feature) -> Entry:
    if isinstance(feature, Mapping):
        return {"struct": describe_features(feature)}
    if isinstance(feature, List):
        inner = _describe(feature.feature)
        item = next(iter(inner.values())) if inner.keys() <= {"dtype", "struct"} else inner
        return {"large_list" if isinstance(feature, LargeList) else "list": item} | (
            {} if feature.length < 0 else {"length": feature.length}
        )
    if isinstance(feature, Value):
        return {"dtype": feature.dtype}
    if isinstance(feature, ClassLabel):
        return {"dtype": {"class_label": {"names": {str(number): name for number, name in enumerate(feature.names)}}}}
    settings: Entry = {
        key: list(value) if isinstance(value, tuple) else value for key, value in to_json(feature).items()
    }
    kind = re.sub(r"(?<=[a-z\d])([A-Z])", r"_\1", settings.pop("_type")).lower()
    return {"dtype": {kind: settings} if settings else kind}


def describe_features(features: Mapping[str, Feature]) -> list[Entry]:
    return [{"name": name, **_describe(feature)} for name, feature in features.items()]
