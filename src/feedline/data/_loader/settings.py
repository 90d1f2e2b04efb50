"""A loader's options as one value, so that the parts of the loader need not know the loader itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any, Literal

import torch
import torch.utils.data as stock

from feedline.core.collate import default_collate
from feedline.core.torch_private import index_sampler_of
from feedline.data._loader.protocols import CollateFn


@dataclass(frozen=True)
class Settings:
    """Frameworks set a loader's attributes after it is made, so these are read anew for each pass, as in torch."""

    sampler: Iterable[object]
    batch_sampler: Iterable[object] | None
    collate_fn: CollateFn
    batch_size: int | None
    drop_last: bool
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: BaseContext | None
    generator: torch.Generator | None
    pin_memory: bool
    seed: int | None
    device: torch.device | str | int | None
    device_cache: int
    device_decode: float
    cache: Literal["auto"] | int
    on_error: Literal["raise", "skip"]
    max_skipped: float
    executor: Literal["auto", "threads", "processes", "ray"]
    snapshot_every_n_steps: int
    stop_together: bool
    like_torchdata: bool  # Whether the loader stands in for torchdata's.
    given_seed: int | None  # The `seed`, unless the loader has drawn it or has taken it from a state.
    order_seed: int | None  # The `seed`, if it decides the order as well as the augmentations.

    @classmethod
    def of(cls, loader: stock.DataLoader[object], **options: Any) -> Settings:
        """`options` are the fields that are no attributes of the loader."""
        options = {f.name: getattr(loader, f.name) for f in dataclasses.fields(cls) if f.name not in options} | options
        sampler, batched = index_sampler_of(loader)
        options |= {"batch_sampler": sampler} if batched else {"batch_sampler": None, "sampler": sampler}
        if loader.collate_fn is stock.default_collate:
            options["collate_fn"] = default_collate
        return cls(**options)

    @property
    def batched(self) -> bool:
        return self.batch_sampler is not None

    @property
    def collates_by_default(self) -> bool:
        return self.collate_fn is default_collate

    @property
    def ahead(self) -> int:
        """The batches that torch's loader would ask for before they are needed."""
        return self.num_workers * (self.prefetch_factor or 0)
