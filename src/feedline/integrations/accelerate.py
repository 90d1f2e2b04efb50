"""Our loader under accelerate, whose own `prepare` would put a stock loader in its place."""

from __future__ import annotations

import inspect
import itertools
import logging
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.utils.data as stock
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from accelerate.utils import broadcast_object_list

from feedline.core.keys import draw_seed
from feedline.core.reshuffled import Reshuffled
from feedline.core.torch_private import unwrap_pipe
from feedline.data import DataLoader, DistributedSampler
from feedline.data._feeds import is_pipe, is_stream
from feedline.data._feeds.indexed.sampling import Sampling, iterates_as
from feedline.data._loader.hosts import hosted
from feedline.data.distributed import DealtSampler
from feedline.streams.dealing import Dealing

log = logging.getLogger("feedline")
_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()
_SAMPLING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")


class PreparedLoader(DataLoader[Any]):
    """Tells accelerate of an epoch's last batch, for gradient accumulation and `gather_for_metrics`."""

    _is_accelerate_prepared = True
    end_of_dataloader = False
    gradient_state: Any
    dealing: Dealing
    total_batch_size: int | None
    skip_batches = 0

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    @property
    def remainder(self) -> int:
        """The samples in the last step of all ranks that are not padding. 0 or -1 if there is none."""
        return self.dealing.remainder

    def get_sampler(self) -> Any:
        return self.sampler

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._epochs.loaded is None or self._epochs.loaded["pass"] is None:
            for holder in self._holders():  # As accelerate does. Ours move on by themselves.
                if not isinstance(holder, Reshuffled):
                    holder.set_epoch(self._epochs.coming)
        self.end_of_dataloader, skipped, self.skip_batches = False, self.skip_batches, 0
        self.gradient_state._add_dataloader(self)
        try:
            yield from itertools.islice(self._batches(), skipped, None)
        finally:
            self.gradient_state._remove_dataloader(self)

    def _batches(self) -> Iterator[Any]:
        batches = self._get_iterator()
        if batches.knows_its_end:
            for batch in batches:
                self.end_of_dataloader = batches.finished
                yield batch
            return
        ahead = hosted(self, batches, reads_ahead=True)
        for batch, following in itertools.pairwise(itertools.chain(ahead, [ahead])):
            self.end_of_dataloader = following is ahead
            yield batch

    def save(self, folder: str | Path, name: str) -> None:
        rank, world = self.ranks
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save({"world": world, "state": self.state_dict()}, Path(folder, f"{name}_{rank}.bin"))

    def load(self, folder: str | Path, name: str) -> bool:
        """This rank's state. After a change in the number of ranks that of rank 0, which serves if it is elastic."""
        rank, world = self.ranks
        paths = [path for number in (rank, 0) if (path := Path(folder, f"{name}_{number}.bin")).exists()]
        if not paths:
            log.warning("%s holds no state of this loader.", folder)
            return False
        saved = torch.load(paths[0], weights_only=True)
        self.load_state_dict((saved if saved["world"] == world else torch.load(paths[-1], weights_only=True))["state"])
        return True


def _dealing(accelerator: Any, loader: Any) -> Dealing:
    """accelerate works out the data-parallel rank, from any device mesh, for a loader that is then dropped."""
    probe = accelerator.prepare_data_loader(stock.DataLoader(range(1), accelerator.num_processes))  # type: ignore[arg-type]
    accelerator._dataloaders.remove(probe)
    rank = getattr(probe.batch_sampler, "process_index", 0)
    world = getattr(probe.batch_sampler, "num_processes", 1)
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
    if accelerator.split_batches and size % world:
        raise ValueError(f"With split_batches, the batch size {size} must be a multiple of the {world} processes.")
    drop_last = getattr(loader.batch_sampler, "drop_last", loader.drop_last)
    return Dealing(
        rank, world, size // world if accelerator.split_batches else size, accelerator.even_batches, drop_last
    )


def _agreed(value: Any) -> Any:
    return broadcast_object_list([value])[0]


def _deal_samples(accelerator: Any, loader: Any, dealing: Dealing) -> dict[str, Any]:
    sampling = Sampling.of(loader)
    sampler = sampling.sampler
    plain = iterates_as(loader.batch_sampler, stock.BatchSampler)
    if sampling.distributed or hasattr(sampler, "dp_size") or (dealing.world == 1 and not plain):
        return {"batch_sampler": loader.batch_sampler} if sampling.batched else {"sampler": sampler, "batch_size": None}
    shuffles_all = isinstance(sampler, stock.RandomSampler) and not sampler.replacement
    if accelerator.use_seedable_sampler and shuffles_all and len(sampler) == len(loader.dataset):
        seed = accelerator.dataloader_config.data_seed
        sampler = DistributedSampler(loader.dataset, 1, 0, seed=_agreed(torch.initial_seed() if seed is None else seed))
    elif isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
        generator.set_state(_agreed(generator.get_state()))
    if plain and sampling.draw is not None:
        return {"sampler": DealtSampler(sampler, dealing), "batch_size": dealing.size, "drop_last": dealing.drop_last}
    if not sampling.batched:
        return {"sampler": _Singles(stock.BatchSampler(sampler, 1, False), dealing, False), "batch_size": None}
    if getattr(loader.batch_sampler, "batch_size", None):
        dealing.note(len(sampler) if plain and hasattr(sampler, "__len__") else len(loader.dataset))
    return {"batch_sampler": _Batches(loader.batch_sampler, dealing, accelerator.split_batches)}


class _Batches(BatchSamplerShard):
    """For a sampler that we cannot draw at once."""

    def __init__(self, batches: Any, dealing: Dealing, splits: bool) -> None:
        super().__init__(batches, dealing.world, dealing.rank, splits, dealing.pads)
        self.dealt_from = batches, getattr(batches, "sampler", None)


class _Singles(_Batches):
    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(super().__iter__())


def _deal_items(dataset: Any, dealing: Dealing) -> Any:
    if is_stream(dataset):
        dataset.entropy = _agreed(dataset.entropy)
        return dataset.dealt(dealing)
    if is_pipe(dataset):
        from feedline.datapipes.iter.running import dealt

        return dealt(unwrap_pipe(dataset), dealing)
    if hasattr(type(dataset), "__len__"):
        dealing.note(len(dataset))
    return IterableDatasetShard(dataset, dealing.size, dealing.drop_last, dealing.world, dealing.rank)


def prepare_without_hooks(accelerator: Any, loader: stock.DataLoader[Any], kind: type = PreparedLoader) -> Any:
    if accelerator.dispatch_batches:
        raise ValueError("Each process runs its own feedline loader, so dispatch_batches=True is not supported.")
    names = inspect.signature(DataLoader).parameters.keys() - set(_SAMPLING)
    options = {name: vars(loader)[name] for name in names if name in vars(loader)}
    dealing = _dealing(accelerator, loader)
    options |= {name: getattr(loader, name) for name in ("dataset", "multiprocessing_context")}
    # All ranks must draw one order, and a checkpoint is then enough to repeat all later epochs.
    options["seed"] = _agreed(draw_seed(loader.generator)) if options.get("seed") is None else _agreed(options["seed"])
    if accelerator.device_placement and options.get("device") is None:
        options["device"] = accelerator.device
    if not isinstance(loader.dataset, stock.IterableDataset):
        options |= _deal_samples(accelerator, loader, dealing)
    else:
        dealt = _deal_items(loader.dataset, dealing) if dealing.world > 1 else loader.dataset
        options |= {"dataset": dealt, "batch_size": loader.batch_size and dealing.size, "drop_last": loader.drop_last}
    prepared = kind(**options)
    prepared.gradient_state, prepared.dealing = accelerator.gradient_state, dealing
    prepared.total_batch_size = dealing.size * dealing.world
    return prepared


def prepare(accelerator: Any, loader: stock.DataLoader[Any]) -> PreparedLoader:
    """In place of `accelerator.prepare(loader)`. The result's state is saved by `save_state`, for every rank.

    >>> loader = prepare(accelerator, DataLoader(dataset, batch_size=32, shuffle=True))
    """
    prepared = accelerator.prepare_data_loader(prepare_without_hooks(accelerator, loader))
    name = f"feedline_{next(_numbers.setdefault(accelerator, itertools.count()))}"
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: prepared.save(folder, name))
    accelerator.register_load_state_pre_hook(lambda models, folder: prepared.load(folder, name))
    return prepared
