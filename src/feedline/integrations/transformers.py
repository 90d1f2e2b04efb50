"""A `Trainer` that loads through our engine, and resumes from the loader's state instead of replaying batches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch.utils.data as stock
import transformers
from transformers.trainer_utils import has_length

from feedline.data import DataLoader
from feedline.datasets import Dataset
from feedline.integrations.accelerate import PreparedLoader, prepare_without_hooks

_NAME = "feedline"


class _TrainerLoader(PreparedLoader):
    def set_epoch(self, epoch: int) -> None:
        """Without a length, `Trainer` counts epochs from 0 again after a resume, and our own count is the true one."""
        if has_length(self):
            super().set_epoch(epoch)


class TrainerMixin:
    """Put it before any subclass of `transformers.Trainer`: `class Mine(TrainerMixin, SFTTrainer)`.

    `loader_options` are further arguments for our `DataLoader`, such as `cache` or `on_error`.
    """

    loader_options: ClassVar[Mapping[str, Any]] = {}
    _train_loader: PreparedLoader | None = None
    _resumed = False

    def _needed(self: Any, dataset: Any, description: str) -> tuple[Any, Any]:
        """The dataset and the collator. Unused columns go before they are decoded, unless a transform may want them."""
        theirs = any(kind.__module__ == "datasets.arrow_dataset" for kind in type(dataset).__mro__)
        if theirs or (isinstance(dataset, Dataset) and dataset.format["type"] != "custom"):
            return self._remove_unused_columns(dataset, description), self.data_collator
        return dataset, self._get_collator_with_removed_columns(self.data_collator, description)

    def _get_dataloader(
        self: Any,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> PreparedLoader:
        args, iterable = self.args, isinstance(dataset, stock.IterableDataset)
        sampler = None if iterable or sampler_fn is None else sampler_fn(dataset)
        sampling = {"batch_size": batch_size, "sampler": sampler, "drop_last": args.dataloader_drop_last}
        dataset, collator = self._needed(dataset, description)
        names = inspect.signature(stock.DataLoader).parameters.keys() - sampling.keys()
        options = {name: getattr(args, f"dataloader_{name}") for name in names if hasattr(args, f"dataloader_{name}")}
        options["pin_memory"] &= args.device.type != "cpu"
        options |= {"batch_sampler": sampler} if hasattr(sampler, "dp_size") else sampling
        options |= {"seed": args.seed if args.data_seed is None else args.data_seed, **self.loader_options}
        loader = prepare_without_hooks(
            self.accelerator, DataLoader(dataset, collate_fn=collator, **options), _TrainerLoader
        )
        if is_training:
            self._train_loader, self._resumed = loader, False
        elif dataloader_key is not None and args.dataloader_persistent_workers:
            self._eval_dataloaders = {**getattr(self, "_eval_dataloaders", {}), dataloader_key: loader}
        return loader

    def _save_rng_state(self, output_dir: str) -> None:
        """This is the part of a checkpoint that every rank writes."""
        super()._save_rng_state(output_dir)  # type: ignore[misc]
        if self._train_loader is not None:
            self._train_loader.save(output_dir, _NAME)

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        if checkpoint is not None and self._train_loader is not None and not self.args.ignore_data_skip:
            self._resumed = self._train_loader.load(checkpoint, _NAME)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]
        dataloader.skip_batches = 0 if self._resumed else num_batches  # A stock Trainer's checkpoint has no state.
        return dataloader


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with the same arguments and the same order of samples."""
