"""`bench`: our loader against torch's, for several numbers of workers."""

from __future__ import annotations

import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch.utils.data as stock
from tqdm.auto import tqdm

from feedline.cli.report import Report
from feedline.cli.sources import columns_of, label_columns, main_split, open_splits
from feedline.core.host import cores_here
from feedline.data import DataLoader
from feedline.datasets import Dataset, Image
from feedline.datasets._types import Example

_NEARLY = 0.95  # The fewest workers that reach this share of the best rate are suggested.


class _OneByOne(stock.Dataset[Example]):
    """The data as a hand-written dataset gives it."""

    def __init__(
        self, rows: Dataset, column: str | None = None, transform: Callable[..., object] | None = None
    ) -> None:
        self.rows, self.column, self.transform = rows, column, transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        row = self.rows[index]
        if self.column is None or self.transform is None:
            return row
        return row | {self.column: self.transform(row[self.column].convert("RGB"))}


def _augmentation(transforms: ModuleType, size: int) -> Callable[..., object]:
    steps = transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    return transforms.Compose([*steps, transforms.Normalize([0.5], [0.5])])


class _Contest(NamedTuple):
    work: str  # What is done, in words.
    ours: Dataset
    theirs: _OneByOne
    collate_fn: Callable[[list[Example]], object] | None = None


def _contest(dataset: Dataset, batch_size: int, size: int) -> _Contest:
    if images := columns_of(dataset.features, Image)[:1]:
        from feedline.vision import transforms

        rows = dataset.select_columns(images + label_columns(dataset.features))
        home = "torchvision" if importlib.util.find_spec("torchvision") else "feedline.vision"
        theirs = _OneByOne(rows, images[0], _augmentation(importlib.import_module(f"{home}.transforms"), size))
        work = (
            f"decode, random crop to {size}, flip and normalise, with no cache; torch's loader runs {home}'s transforms"
        )
        return _Contest(work, rows.with_transform({images[0]: _augmentation(transforms, size)}), theirs)
    tensors = dataset.with_format("torch")
    try:
        next(iter(DataLoader(tensors, min(16 * batch_size, 1024), shuffle=True)))
    except (RuntimeError, TypeError, ValueError):
        return _Contest("rows as Python objects, since they do not stack", dataset, _OneByOne(dataset), list)
    return _Contest("rows as tensors; torch's loader asks for them one by one", tensors, _OneByOne(tensors))


def _sizes(loader: Any) -> Iterator[int]:
    while True:
        for step, _ in enumerate(loader):
            yield min(loader.batch_size, len(loader.dataset) - step * loader.batch_size)


def _rate(loader: Any, seconds: float) -> float:
    """Samples a second, over as many epochs as it takes, after each worker's first batch."""
    sizes = _sizes(loader)
    for _ in range(max(loader.num_workers, 1)):
        next(sizes)
    began, samples = time.perf_counter(), next(sizes)
    while (spent := time.perf_counter() - began) < seconds:
        samples += next(sizes)
    return samples / spent


def bench(source: str, split: str | None, config: str | None, batch_size: int, size: int, seconds: float) -> Report:
    dataset, cores = main_split(open_splits(source, split, config)), cores_here()
    if len(dataset) == 0:
        raise ValueError("There are no rows to load.")
    work, ours, theirs, collate_fn = _contest(dataset, batch_size, size)
    powers_of_two = (2**n for n in range(1, cores.bit_length()))
    rates = []
    for workers in tqdm(sorted({0, *powers_of_two, cores}), "Timing", leave=False, disable=None):
        shared = {"shuffle": True, "num_workers": workers, "collate_fn": collate_fn, "persistent_workers": workers > 0}
        peer = _rate(stock.DataLoader(theirs, batch_size, **shared), seconds)
        own = _rate(DataLoader(ours, batch_size, cache=False, **shared), seconds)
        rates.append({"workers": workers, "torch": round(peer, 1), "feedline": round(own, 1)})
    best, best_peer = (max(rate[name] for rate in rates) for name in ("feedline", "torch"))
    suggested = next(rate["workers"] for rate in rates if rate["feedline"] >= _NEARLY * best)
    lines = [f"Shuffled batches of {batch_size}: {work}.", f"{'workers':>7} {'torch':>12} {'feedline':>12}  samples/s"]
    lines += [f"{rate['workers']:7} {rate['torch']:12,.0f} {rate['feedline']:12,.0f}" for rate in rates]
    lines.append(f"At their best, feedline is {best / best_peer:.1f} times as fast. Use num_workers={suggested}.")
    return Report(
        {"work": work, "rates": rates, "ratio": round(best / best_peer, 2), "suggested_workers": suggested}, lines
    )
