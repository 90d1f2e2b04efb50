"""The feed of a user's `IterableDataset`."""

from __future__ import annotations

import dataclasses

from torch.utils.data import BatchSampler, IterableDataset, IterDataPipe

from feedline.core.digest import digest
from feedline.core.indexed import SlowPath, Traits
from feedline.core.keys import derive, draw_seed
from feedline.core.torch_private import unwrap_pipe
from feedline.core.user_code.held_generators import HeldState
from feedline.data._feeds.hooks import has_hooks
from feedline.data._feeds.iterable.cursor import CopyCursor, HookStates
from feedline.data._feeds.iterable.fetch import CopyFetcher, Opening
from feedline.data._feeds.iterable.in_workers import Cursor, WorkerBatches
from feedline.data._feeds.iterable.inline import InlineBatches, SharedDraws
from feedline.data._feeds.iterable.watching import may_ask_the_process
from feedline.data._loader.feed import Description, Feed, Identity
from feedline.data._loader.passes import Pass, State
from feedline.data._loader.placement import Placement, only_seeds, place_work
from feedline.data._loader.resources import Resources
from feedline.data._loader.settings import Settings
from feedline.data._loader.workers import Workers


class IterableFeed(Feed[IterableDataset[object]]):
    seeds_batches = False

    def __init__(self, dataset: IterableDataset[object], resources: Resources) -> None:
        super().__init__(dataset, resources)
        self._name = type(unwrap_pipe(dataset)).__name__
        self._draws = SharedDraws()
        self._latest: WorkerBatches | None = None

    def _placement(self, settings: Settings) -> Placement:
        advice = "runs as written. IterableDataset.from_generator with a map shares the work among the workers."
        return place_work(settings, Traits(user_code=(SlowPath(f"{self._name}.__iter__", advice),)))

    def _compares(self, settings: Settings) -> bool:
        """Whether the dataset could shard itself in a way that we cannot watch."""
        return settings.num_workers > 1 and (
            not only_seeds(settings.worker_init_fn) or may_ask_the_process(self.dataset)
        )

    def hooks_need_a_pass(self, settings: Settings) -> bool:
        return has_hooks(self.dataset) and self._placement(settings).place != "processes"

    def _draw_seeds(self, settings: Settings, run: Pass) -> int:
        """Take from torch's generator what its loader takes, in the same order. Returns the seed for the workers."""
        is_pipe, first = isinstance(self.dataset, IterDataPipe), run.worker_seed is None
        if is_pipe:
            self.draw_pipe_seed(settings, run, shared=True)
        seed = run.draw_base_seed(settings, settings.seed if settings.num_workers or is_pipe else None)
        if is_pipe and first and settings.num_workers and settings.seed is None and run.saved is None:
            draw_seed(settings.generator)  # As its workers start, torch draws a pipe seed that it never uses.
        return seed

    def _new_cursor(self, settings: Settings, run: Pass, count: int) -> Cursor:
        carried = run.carried.get("snapshots")
        if not carried and run.previous is not None:
            carried = run.previous.carry().get("snapshots")
        copies = [CopyCursor(snapshot=HookStates.from_json(snapshot)) for snapshot in carried or ()]
        if run.saved is not None:
            copies = list(map(CopyCursor.from_json, run.saved["lanes"]))
        compared = count > 1 and self._compares(settings)
        shards_itself = self._latest is not None and any(each.sharded for each in self._latest.copies)
        started = count if compared or shards_itself or len(copies) == count else 1
        return Cursor(tuple(copies if len(copies) == started else [CopyCursor()] * started), 0, compared)

    def open(self, settings: Settings, run: Pass, workers: Workers) -> InlineBatches | WorkerBatches:
        placement, saved = self._placement(settings), run.saved
        count = settings.num_workers if placement.place == "processes" else 1
        copies = tuple(map(CopyCursor.from_json, saved["lanes"])) if saved else ()
        if saved and any(each.batches or each.done for each in copies):  # The pass ends where and as it began.
            count, cursor = len(copies), Cursor(copies, saved["turn"], saved.get("compared", False))
            if count > 1 or "origins" in saved:
                placement = dataclasses.replace(placement, place="processes" if count > 1 else "inline")
        else:
            cursor = self._new_cursor(settings, run, count)
        init_fn = None if placement.place == "inline" else settings.worker_init_fn
        setup = workers.setup(self.dataset, placement, self._draw_seeds(settings, run), init_fn)
        batcher = settings.batch_sampler if isinstance(settings.batch_sampler, BatchSampler) else None
        batching = batcher, settings.drop_last, settings.snapshot_every_n_steps
        fetcher = CopyFetcher(setup, settings.collate_fn, *batching, self.ranks(settings))
        key, reseeds = derive(run.base_seed, self.ranks(settings)[0]), run.keyed_by_rank and run.base_seed != setup.seed
        persistent = settings.persistent_workers and placement.place == "processes"
        opening = Opening(run.base_seed, key, run.pipe_seed, cursor.copies[0], False, reseeds, persistent, False)
        if placement.place == "inline":
            return InlineBatches(fetcher, opening, run, self._draws, workers.tally)
        start = dataclasses.replace(run.position, cursor=cursor)
        self._latest = WorkerBatches(fetcher, opening, start, count, workers)
        return self._latest

    def identity(self, settings: Settings) -> Identity:
        return Identity(
            digest(self._name), {"class": None, "batch_size": settings.batch_size}, list(self.ranks(settings))
        )

    def save(self, settings: Settings) -> State:
        return {"global_generators": self._draws.save()}

    def load(self, settings: Settings, state: State) -> None:
        self._draws = SharedDraws()
        self._draws.load(state["global_generators"])

    def describe(self, settings: Settings) -> Description:
        once = "yes: unless it asks which worker it is in, one worker runs it"
        if self._compares(settings):
            once = "yes if it shards itself, or gives every worker the same batches; else no, as in torch"
        resume = "yes, by replay, which raises if the first batch differs"
        if has_hooks(self.dataset):
            resume = f"yes, through {self._name}.state_dict"
        elif self._draws.by_both:
            resume = "no: it draws from a global generator that the training loop draws from too"
        elif HeldState(self.dataset, settings.collate_fn):
            resume = "no, if it draws from the generator that it holds: save that in its state_dict"
        promises = {
            "each sample once": once,
            "same for any worker count": "no, if it shards itself or draws: it sees the generators that torch gives it",
            "exact resume": resume,
            "resume on other ranks": "no",
        }
        return Description((f"{self._name}.__iter__, called as written",), self._placement(settings), promises)
