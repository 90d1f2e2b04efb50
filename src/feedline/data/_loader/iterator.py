"""The loader's iterator, which delivers every batch of every kind of dataset."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sized
from typing import Any, NoReturn

from feedline.core.reshuffled import Reshuffled
from feedline.core.timing import timed
from feedline.data._loader.epochs import Epochs, note_of, show_reshuffles
from feedline.data._loader.feed import Feed
from feedline.data._loader.passes import Batches, Pass
from feedline.data._loader.settings import Settings
from feedline.data._loader.stats import Tally
from feedline.data._loader.workers import Workers


class LoaderIterator(Iterator[Any]):
    _pass_workers: Workers | None = None
    _batches: Batches[object] | None = None  # None once the pass is over.

    def __init__(self, feed: Feed[object], settings: Settings, epochs: Epochs, loader: Sized) -> None:
        self._feed, self._settings, self._epochs, self._loader = feed, settings, epochs, loader
        self._holders = feed.holders(settings)
        self._begin()

    def _begin(self) -> None:
        self._started = False
        resources = self._feed.resources
        tally = resources.tally = Tally(resources.planning)
        self._pass_workers = Workers(self._settings, resources, tally)
        self._pass = run = self._epochs.next_pass(self._holders, self._settings)
        if run is None:
            return
        show_reshuffles(self._holders, run.notes)
        run.batches = self._batches = self._feed.open(self._settings, run, self._pass_workers)
        run.delivered.position = run.batches.start
        self._epochs.adopt(run)
        self.opened_with = list(map(note_of, self._holders))
        tally.begun(run.delivered)

    def __next__(self) -> Any:
        try:
            if not self._started:
                self._start()
            run, batches, workers = self._pass, self._batches, self._pass_workers
            if run is None or batches is None or workers is None:
                raise StopIteration
            delivery = batches.next()
            if delivery is None:
                self._end(run)
            batch, position = delivery
            if workers.mover is not None:
                batch = timed(workers.tally.stages, "copying", workers.mover.deliver, batch)
                batches.change_next(workers.mover.start)  # The next copy runs while the training uses this batch.
            if position.last or run.delivered.position is batches.start or run is not self._epochs.current:
                self._prepare_delivery(run, position.last, workers.tally)
        except BaseException:
            del self  # A traceback can live long, and must not keep the workers of a loop that has been left.
            raise
        # Nothing is called after this store, so a signal handler that sees it runs after the caller has the batch.
        run.delivered.position = position
        return batch

    def _start(self) -> None:
        """Much can happen between `iter` and the first `next`."""
        run = self._pass
        if run is None:
            self._epochs.pass_ending(self._holders)
        elif self._batches is None:
            pass
        elif run.attempt < run.epoch.free_attempt and (run.uses_attempt or run.saved is not None):
            self.close()  # Another iterator has begun to deliver this very pass, as in `zip(loader, loader)`.
            self._begin()
        elif self._batches.opens_late:
            notes = zip(run.notes, self.opened_with, map(note_of, self._holders), strict=True)
            run.notes = [note if now.epoch == then.epoch else now for note, then, now in notes]
            show_reshuffles(self._holders, run.notes)
        self._started = True

    def _prepare_delivery(self, run: Pass, last: bool, tally: Tally) -> None:
        """The rare part of a delivery: a pass's first or last batch, or one that follows another pass's."""
        tally.first = tally.first or tally.spent()
        run.epoch.free_attempt = max(run.epoch.free_attempt, run.attempt + 1)
        self._epochs.return_to(run)
        if last and run is self._epochs.current:
            self._forget_reading()

    def _forget_reading(self) -> None:
        """As a pass finishes. Whatever has read our sampler or stream so far was about this pass."""
        for holder in self._holders:
            if isinstance(holder, Reshuffled):
                holder.was_read = False

    def _end(self, run: Pass) -> NoReturn:
        self._epochs.return_to(run)
        self.close()
        if run is self._epochs.current and not run.finished:
            self._forget_reading()
        run.closed = True
        raise StopIteration

    @property
    def knows_its_end(self) -> bool:
        """Whether `finished` turns true with the last batch, and not only after it."""
        return self._batches is None or self._batches.knows_its_end

    @property
    def finished(self) -> bool:
        return self._pass is None or self._pass.finished

    def close(self) -> None:
        """End the workers now, rather than when this iterator is dropped."""
        batches, workers, self._batches, self._pass_workers = self._batches, self._pass_workers, None, None
        if workers is not None:
            workers.tally.stop()
            try:
                if batches is not None:
                    batches.close()
            finally:
                workers.close()

    _shutdown_workers = close  # torch's name for it, which programs call.

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # At exit, modules may be gone already.
            self.close()

    def __len__(self) -> int:
        return len(self._loader)

    def __getstate__(self) -> NoReturn:
        raise TypeError("A loader's iterator cannot be pickled. Save `loader.state_dict()` instead.")
