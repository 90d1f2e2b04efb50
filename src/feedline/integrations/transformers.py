"""A `Trainer` that loads through our engine, and resumes from the loader's state instead of replaying batches."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
import torch.utils.data as stock
import transformers
from transformers.trainer_utils import has_length

from feedline.core.deferred import is_instance
from feedline.data import DataLoader
from feedline.datasets import Dataset
from feedline.integrations._bookmarks import Bookmark
from feedline.integrations.accelerate import PreparedLoader, prepare_without_hooks, skip_first_batches

if TYPE_CHECKING:
    from transformers import DataCollator
    from transformers import Trainer as _Host
else:
    _Host = object  # The mixin leaves it to the user which subclass of `Trainer` it goes with.

T = TypeVar("T")
_NAME = "feedline"


class _TrainerLoader(PreparedLoader[T]):
    _epochs_before = 0  # Without a length, `Trainer` counts its epochs from 0 again after a resume.

    def set_epoch(self, epoch: int) -> None:
        if self._epochs.loaded is not None and not has_length(self):
            self._epochs_before = self.epoch - epoch
            if self._saved_pass is not None:
                return
        super().set_epoch(self._epochs_before + epoch)


class _AfterBlanks(stock.IterableDataset[T | None]):
    """Some blanks, and then a loader's batches. An older `Trainer` always skips on resume, so it is given blanks."""

    def __init__(self, loader: PreparedLoader[T], blanks: int) -> None:
        self._loader, self._blanks = loader, blanks

    def __iter__(self) -> Iterator[T | None]:
        return itertools.chain(itertools.repeat(None, self._blanks), self._loader)

    def in_stock_loader(self) -> stock.DataLoader[T | None]:
        """With a generator of its own, it draws nothing from torch's."""
        return stock.DataLoader(self, None, collate_fn=lambda batch: batch, generator=torch.Generator())


class TrainerMixin(_Host):
    """Put it before any subclass of `transformers.Trainer`: `class Mine(TrainerMixin, SFTTrainer)`.

    `loader_options` are further arguments for our `DataLoader`, such as `cache` or `on_error`.
    """

    loader_options: ClassVar[Mapping[str, object]] = {}
    _train_loader: PreparedLoader[object] | None = None
    _before_step: tuple[int, Bookmark] | None = None  # The steps so far, and the state before the next one's batches.

    def _needed(self, dataset: stock.Dataset[T], description: str) -> tuple[stock.Dataset[T], DataCollator]:
        """The dataset and the collator. Unused columns go before they are decoded, unless a transform may want them."""
        theirs = is_instance(dataset, "datasets", "Dataset")
        if theirs or (isinstance(dataset, Dataset) and dataset.format["type"] != "custom"):
            return self._remove_unused_columns(dataset, description), self.data_collator
        return dataset, self._get_collator_with_removed_columns(self.data_collator, description)

    def _get_dataloader(
        self,
        dataset: stock.Dataset[T],
        description: str,
        batch_size: int,
        sampler_fn: Callable[[stock.Dataset[T]], Iterable[int] | None] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> PreparedLoader[T]:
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
            self._train_loader, self._before_step = loader, None
        elif dataloader_key is not None and args.dataloader_persistent_workers:
            self._eval_dataloaders = {**getattr(self, "_eval_dataloaders", {}), dataloader_key: loader}
        return loader

    def get_batch_samples(self, *args: object, **kwargs: object) -> tuple[list[object], torch.Tensor | int | None]:
        """A checkpoint that SIGTERM asks for may come after a step's batches are taken, and before the step."""
        if self._train_loader is not None:
            self._before_step = self.state.global_step, self._train_loader.bookmark()
        return super().get_batch_samples(*args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        """This is the part of a checkpoint that every rank writes."""
        super()._save_rng_state(output_dir)
        if self._train_loader is not None:
            steps, state = self._before_step or (None, dict)
            self._train_loader.save(output_dir, _NAME, state() if steps == self.state.global_step else None)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or self._train_loader is None or self.args.ignore_data_skip:
            return
        if not any(hasattr(transformers.Trainer, name) for name in ("get_resumed_dataloader", "_run_epoch")):
            raise RuntimeError(
                f"With transformers {transformers.__version__} this Trainer cannot resume exactly. Use transformers "
                "5.5 or later, or set ignore_data_skip=True to start the epoch over."
            )
        self._train_loader.load(checkpoint, _NAME)

    def get_resumed_dataloader(self, dataloader: stock.DataLoader[T], num_batches: int) -> stock.DataLoader[T]:
        """The loader for a resumed epoch. Ours skips batches only if the checkpoint has no state of it."""
        if isinstance(dataloader, PreparedLoader):
            return skip_first_batches(dataloader, num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, **run: Any) -> object:
        """Releases without `get_resumed_dataloader` always put a stock loader that skips in the place of ours."""
        loader, done = run["train_dataloader"], run["steps_trained_in_current_epoch"]
        skips = done and run["epoch"] == run["epochs_trained"] and not self.args.ignore_data_skip
        if skips and isinstance(loader, PreparedLoader) and not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            loader.set_epoch(run["epoch"])
            run["train_dataloader"] = _AfterBlanks(skip_first_batches(loader, done), done).in_stock_loader()
        return super()._run_epoch(**run)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with the same arguments and the same order of samples."""
