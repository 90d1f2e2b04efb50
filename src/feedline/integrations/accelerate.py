"""Our loader under accelerate, whose own `prepare` would put a stock loader in its place."""

from __future__ import annotations

import inspect
import itertools
import logging
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.utils.data as stock
from accelerate import Accelerator, data_loader
from accelerate.state import GradientState
from accelerate.utils import gather_object, synchronize_rng_states

from feedline.core.host import rank_and_world_size
from feedline.core.keys import derive, draw_seed
from feedline.core.reshuffled import Reshuffled
from feedline.core.user_code.generators import pack_state, unpack_state
from feedline.data import DataLoader
from feedline.data._feeds import is_stream
from feedline.data._loader.epochs import note_of
from feedline.data._loader.feed import own_generators
from feedline.data._loader.iterator import LoaderIterator
from feedline.data._loader.passes import State
from feedline.integrations._bookmarks import Bookmark, bookmark
from feedline.integrations._callers import is_called_by
from feedline.integrations._dealing import agreed, deal_items, deal_samples, dealing_for, is_divided, synchronizes
from feedline.integrations._dealt_iterable import DealtIterable
from feedline.streams.dealing import Dealing

__all__ = ["PreparedLoader", "prepare", "skip_first_batches"]

T = TypeVar("T", covariant=True)
log = logging.getLogger("feedline")
_numbers: weakref.WeakKeyDictionary[Accelerator, Iterator[int]] = weakref.WeakKeyDictionary()
_SAMPLING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")


class PreparedLoader(DataLoader[T]):
    """Tells accelerate of an epoch's last batch, for gradient accumulation and `gather_for_metrics`.

    Its epoch always ends with its last batch, since it reads ahead where it must to know that.
    """

    _is_accelerate_prepared = True
    end_of_dataloader = False
    gradient_state: GradientState
    dealing: Dealing
    total_batch_size: int | None
    skip_batches = 0
    rng_types: tuple[str, ...] = ()  # The global generators that the user has asked accelerate to synchronise.
    synchronizes = False  # Whether the processes agree on each pass as it begins.
    _behind: Bookmark | None = None  # The state before a batch that has only been read ahead.
    deals_anew = False  # Whether a finished pass moves the epoch of a sampler or stream of ours, or only reshuffles it.
    _is_old_run = False  # Runs that the first release began always deal anew.

    @property
    def dataset(self) -> Any:
        if is_called_by(data_loader.skip_first_batches):
            raise TypeError(
                "accelerate's skip_first_batches would replace this loader by a stock one, which has another order. "
                "Leave it out, since load_state restores this loader's position, or use "
                "feedline.integrations.accelerate.skip_first_batches."
            )
        return vars(self)["dataset"]

    @dataset.setter
    def dataset(self, dataset: stock.Dataset[T]) -> None:
        vars(self)["dataset"] = dataset

    @property
    def epoch(self) -> int:
        """The epoch that is running or comes next. A resumed loop over epochs starts from it."""
        return self._epochs.coming

    @property
    def total_dataset_length(self) -> int:
        """The samples of all ranks together."""
        return len(self.dataset.dataset if isinstance(self.dataset, DealtIterable) else self.dataset)

    @property
    def remainder(self) -> int:
        """The samples in the last step of all ranks that are not padding. 0 or -1 if there is none."""
        return (self.dataset if isinstance(self.dataset, DealtIterable) else self.dealing).remainder

    def get_sampler(self) -> Iterable[object]:
        """The sampler, under the name by which accelerate asks for it."""
        return self.sampler

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_behind": None}

    def __iter__(self) -> Iterator[T]:  # type: ignore[override]
        self._place_pass()
        self.end_of_dataloader, skipped, self.skip_batches = False, self.skip_batches, 0
        self.gradient_state._add_dataloader(self)
        try:
            yield from itertools.islice(self._batches(), skipped, None)
        finally:
            self.gradient_state._remove_dataloader(self)

    @property
    def _saved_pass(self) -> State | None:
        """The pass of a loaded state, until that has gone on."""
        return self._epochs.loaded and self._epochs.loaded["pass"]

    def _place_pass(self) -> None:
        epochs, self._behind = self._epochs, None
        if self.rng_types:
            synchronize_rng_states(list(self.rng_types))
        if epochs.loaded is not None and self._saved_pass is None and not epochs.is_chosen:
            epochs.go_to(epochs.coming, epochs.next_attempt)
        holders = self._holders()
        moved = [(note.epoch or 0) + note.reshuffles for note in epochs.notes(holders)]
        if self.synchronizes:
            moved = self._agree_on_pass(moved)
        moves = (self.deals_anew or self._is_old_run) and self._saved_pass is None
        for holder, number in zip(holders, moved, strict=True):
            if not isinstance(holder, Reshuffled):
                holder.set_epoch(epochs.coming)  # As accelerate does.
            elif moves and number != note_of(holder).epoch:
                holder.set_epoch(number)
        if isinstance(self.dataset, DealtIterable):
            saved = self._saved_pass if self._saved_pass and self._saved_pass["epoch"] == epochs.coming else None
            attempt = epochs.loaded["attempt"] if saved and epochs.loaded else epochs.next_attempt
            is_old = saved and saved["keyed_by_rank"]
            self.dataset.begin_pass(None if is_old else derive(self.seed or 0, epochs.coming, attempt))

    def _agree_on_pass(self, moved: list[int]) -> list[int]:
        """A process may have left the last pass early, or have drawn from the sampler's generator alone.

        All take the pass of the one that is furthest, and the generators of process 0. Returns the holders' epochs.
        """
        epochs, own = self._epochs, own_generators(self._settings())
        place = epochs.coming, epochs.next_attempt, bool(self._saved_pass)
        gathered = gather_object([(place, moved, [pack_state(each.get_state()) for each in own])])
        places, all_moved, states = zip(*gathered, strict=True)
        if len(set(places)) > 1:
            epochs.go_to(*max(places)[:2])
        for generator, state in zip(own, states[0], strict=True):
            generator.set_state(unpack_state(state))
        return max(all_moved)

    def _batches(self) -> Iterator[T]:
        batches = self._get_iterator()
        if batches.knows_its_end:
            for batch in batches:
                self.end_of_dataloader = batches.finished
                yield batch
            return
        for [batch], following in itertools.pairwise(self._read_ahead(batches)):
            self.end_of_dataloader = not following
            yield batch

    def _read_ahead(self, batches: LoaderIterator) -> Iterator[list[T]]:
        """Each batch in a list of one, and then an empty list. Until that, the state stays one batch behind."""
        for number in itertools.count():
            before = bookmark(self, batches._pass, at_once=True)
            taken = list(itertools.islice(batches, 1))
            if number == 0 and isinstance(self.dataset, DealtIterable) and self.dataset.draws_alike:
                self._check_same_samples(self.dataset)
            self._behind = before if taken else None
            yield taken
            if not taken:
                return

    def _check_same_samples(self, dealt: DealtIterable[T]) -> None:
        if len(set(gather_object([dealt.first_sample]))) > 1:
            raise RuntimeError(
                f"{type(dealt.dataset).__name__} begins with another sample in each process, so dealing out its "
                "batches would repeat some samples and lose others. Give its generator one seed in all processes, or "
                "use accelerate's own prepare, where only process 0 reads. If the processes do read the samples in "
                "one order, say so with dispatch_batches=False."
            )

    def bookmark(self) -> Bookmark:
        """A function that gives the state of this moment, even after more batches have been taken."""
        run = self._epochs.current
        return self._behind or bookmark(self, None if run is None or run.finished or self._epochs.is_chosen else run)

    def state_dict(self) -> State:
        """The position after the last batch that the caller has received, even if another has been read ahead."""
        return super().state_dict() if self._behind is None or self._epochs.is_chosen else self._behind()

    def load_state_dict(self, state_dict: State) -> None:
        """Make the next pass go on from a state."""
        is_old = state_dict.get("version") == 1
        super().load_state_dict(self._renewed(state_dict) if is_old else state_dict)
        self._behind, self._is_old_run = None, is_old

    def _renewed(self, old: State) -> State:
        """The first release named a state after the process and not its share, and used accelerate's wrapper."""
        identity, state = self._feed.identity(self._settings()), dict(old)
        if old["ranks"] == list(rank_and_world_size()):
            state["ranks"] = identity.ranks
        if isinstance(self.dataset, DealtIterable):
            state |= {"data": identity.data, "epochs": old["epochs"] or [old["epoch"]]}
            state["pass"] = old["pass"] and old["pass"] | {"epochs": state["epochs"]}
        return state

    def save(self, folder: str | Path, name: str, state: State | None = None) -> None:
        """Write the state into the folder. Each process has its own file, even where several share their data."""
        process, processes = rank_and_world_size()
        # While another loader's loop runs, a pass that was left, such as a short evaluation, is not to go on.
        running = [loader for loader in self.gradient_state.dataloader_references if loader is not None]
        is_left = bool(running) and not any(loader is self for loader in running) and self._epochs.loaded is None
        saved = {"world": processes, "state": state or self.state_dict(), "old": self._is_old_run, "left": is_left}
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save(saved, Path(folder, f"{name}_{process}.bin"))

    def load(self, folder: str | Path, name: str) -> bool:
        """Load this process's state from the folder, and say whether there was one.

        After a change in the number of processes, each loads that of process 0, which serves if it is elastic.
        """
        process, processes = rank_and_world_size()
        paths = [path for number in (process, 0) if (path := Path(folder, f"{name}_{number}.bin")).exists()]
        if not paths:
            log.warning("%s holds no state of this loader.", folder)
            return False
        saved = torch.load(paths[0], weights_only=True)
        if saved["world"] != processes:
            saved = torch.load(paths[-1], weights_only=True)
        self.load_state_dict(saved["state"])
        self._is_old_run |= saved.get("old", False)
        if saved.get("left"):
            self._epochs.go_to(self._epochs.coming, self._epochs.next_attempt)
        return True


def prepare_without_hooks(
    accelerator: Accelerator, loader: stock.DataLoader[T], kind: type[PreparedLoader[T]] = PreparedLoader
) -> PreparedLoader[T]:
    """As `prepare`, for a caller that saves and loads the loader's state itself."""
    if accelerator.dispatch_batches:
        raise ValueError("Each process runs its own feedline loader, so dispatch_batches=True is not supported.")
    names = inspect.signature(DataLoader).parameters.keys() - set(_SAMPLING)
    options = {name: vars(loader)[name] for name in names if name in vars(loader)}
    dealing = dealing_for(accelerator, loader)
    options |= {name: getattr(loader, name) for name in ("dataset", "multiprocessing_context")}
    # All ranks must draw one order, and a checkpoint is then enough to repeat all later epochs.
    given_seed = options.get("seed")
    options["seed"] = agreed(draw_seed(loader.generator) if given_seed is None else given_seed)
    if accelerator.device_placement and options.get("device") is None:
        options["device"] = accelerator.device
    is_iterable = isinstance(loader.dataset, stock.IterableDataset)
    prepared = kind(**options | (deal_items if is_iterable else deal_samples)(accelerator, loader, dealing))
    prepared.gradient_state, prepared.dealing = accelerator.gradient_state, dealing
    prepared.total_batch_size = dealing.size * dealing.world
    prepared.rng_types = tuple(name for name in accelerator.rng_types if name != "generator")
    # A stream's epoch also decides what its user code draws, so it moves as accelerate would move it.
    prepared.deals_anew = accelerator.num_processes > 1 and is_stream(loader.dataset) and not is_divided(loader)
    prepared.synchronizes = synchronizes(accelerator, loader, dealing)
    return prepared


def prepare(accelerator: Accelerator, loader: stock.DataLoader[T]) -> PreparedLoader[T]:
    """In place of `accelerator.prepare(loader)`. The result's state is saved by `save_state`, for every rank.

    >>> loader = prepare(accelerator, DataLoader(dataset, batch_size=32, shuffle=True))
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if getattr(loader, "_is_accelerate_prepared", False):
        raise ValueError("accelerate has divided this loader already. Pass the one that you gave to its prepare.")
    prepared = accelerator.prepare_data_loader(prepare_without_hooks(accelerator, loader))
    name = f"feedline_{next(_numbers.setdefault(accelerator, itertools.count()))}"
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: prepared.save(folder, name))
    accelerator.register_load_state_pre_hook(lambda models, folder: prepared.load(folder, name))
    return prepared


def skip_first_batches(loader: PreparedLoader[T], num_batches: int = 0) -> PreparedLoader[T]:
    """In place of accelerate's. The loader's next pass begins at this batch, unless a loaded state says where it does.

    It is only needed with a checkpoint that holds no state of the loader. The skipped batches are made and dropped.
    """
    loader.skip_batches = num_batches if loader._epochs.loaded is None else 0
    return loader
