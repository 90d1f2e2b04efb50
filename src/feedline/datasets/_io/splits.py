"""Which files make up which split, and which rows a request such as `train[:10%]` asks for."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath

_WORDS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
_PATTERNS = {split: re.compile(rf"(^|[-._ \d])({words})($|[-._ \d])", re.IGNORECASE) for split, words in _WORDS.items()}
_SHARD = re.compile(r"data/([\w.]+)-\d{5}-of-\d{5}[^/]*")
_REQUEST = re.compile(r"([\w.-]+)(?:\[(-?[\d_]+%?)?:(-?[\d_]+%?)?\])?")


def _named_in(parts: Sequence[str]) -> str | None:
    return next((split for part in parts for split, pattern in _PATTERNS.items() if pattern.search(part)), None)


def detect_splits(paths: Sequence[str]) -> dict[str, list[int]]:
    """The numbers of the relative `paths` in each split: by shard names, else by folders, else by file names."""
    rules: list[Callable[[str], str | None]] = [
        lambda path: match[1] if (match := _SHARD.fullmatch(path)) else None,
        lambda path: _named_in(PurePosixPath(path).parts[:-1]),
        lambda path: _named_in(PurePosixPath(path).parts[-1:]),
    ]
    for rule in rules:
        splits: dict[str, list[int]] = {name: [] for name in _WORDS}
        for number, split in enumerate(map(rule, paths)):
            if split is not None:
                splits.setdefault(split, []).append(number)
        if any(splits.values()):
            return {name: numbers for name, numbers in splits.items() if numbers}
    return {"train": list(range(len(paths)))}


def _bound(text: str | None, length: int) -> int | None:
    if text is None or not text.endswith("%"):
        return None if text is None else int(text)
    if abs(int(text[:-1])) > 100:
        raise ValueError(f"{text} is not between -100% and 100%.")
    return round(int(text[:-1]) * length / 100) + (length if int(text[:-1]) < 0 else 0)


def _rows(start: str | None, stop: str | None, length: int) -> slice:
    return slice(_bound(start, length), _bound(stop, length))


def parse_request(request: str, available: Sequence[str]) -> Iterator[tuple[str, Callable[[int], slice] | None]]:
    """Each split that a request names, and a function from its length to the rows, if not all."""
    for term in request.split("+") if request != "all" or "all" in available else available:
        match = _REQUEST.fullmatch(term.replace(" ", ""))
        if match is None:
            raise ValueError(
                f"Cannot make sense of the split {request!r}. It may be like train, train[:10%] or train[5:]+test."
            )
        name, start, stop = match.groups()
        if name not in available:
            raise ValueError(f"There is no split {name!r}. The splits are {list(available)}.")
        yield name, functools.partial(_rows, start, stop) if start or stop else None
