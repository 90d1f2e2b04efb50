"""The loader's iterator: it takes torch's draws, hands out jobs, and delivers their batches in order."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.utils.data import IterDataPipe

from feedline.core.host import joined_ranks
from feedline.core.keys import draw_seed
from feedline.core.timing import timed
from feedline.core.torch_private import share_seed_between_ranks
from feedline.data._engine import Engine, Placement, init_fn_of, is_pipe
from feedline.data._fetch import DeviceFetcher, Fetcher
from feedline.data._lanes import Checkpoint
from feedline.data._progress import Pass, Progress, epoch_holders, nothing_carried
from feedline.data._stats import Tally
from feedline.execution.device import Mover
from feedline.execution.executor import Outcome
from feedline.execution.prefetch import Prefetcher

if TYPE_CHECKING:
    from feedline.data.dataloader import DataLoader

_DEVICE_BYTES = 1 << 30  # For batches that wait in the memory of a device.


class Epoch(ABC):
    _prefetcher: Prefetcher | None = None  # None when the work is inline, and once the pass is over.
    _fetcher: Any
    _mover: Mover | None = None
    knows_its_end = False  # Whether `finished` turns true with the last batch, and not only after it.

    def __init__(self, loader: DataLoader[Any], engine: Engine, progress: Progress) -> None:
        self._loader, self._engine, self._progress = loader, engine, progress
        self._holders = epoch_holders(loader)
        self._ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self._mover = engine.mover(loader)
        self._persistent = False
        self._begin_pass()

    def _begin_pass(self) -> None:
        previous = self._progress.current
        if previous is not None and previous.lanes and self._loader.persistent_workers:
            self._progress.carried = {"sampler": None, "datasets": previous.dataset_states()}
        self._pass = run = self._progress.begin(self._holders)
        self._delivered, self._over = False, False
        self._tally = self._engine.tally = Tally(self._engine.planning)
        if run.finished:  # The user has asked for an epoch that was all delivered before the state was saved.
            self._over = True
            self._progress.loaded = None
            self._progress.finish(run, self._holders)
            run.closed = True
        else:
            self._begin(run)
        self._tally.begun(self._counts(run))

    def _counts(self, run: Pass) -> Callable[[], tuple[int, int]]:
        """What gives the batches and the samples so far. It must not keep this iterator alive."""
        return lambda: (run.batches, run.samples)

    @abstractmethod
    def _begin(self, run: Pass) -> None: ...

    @abstractmethod
    def __next__(self) -> Any: ...

    @property
    def finished(self) -> bool:
        return self._pass.finished

    def _draw_seeds(self, run: Pass) -> int:
        """Take from torch's generator what its loader takes here. Returns the seed for the workers."""
        loader, progress = self._loader, self._progress
        if not run.resumed:
            if isinstance(loader.dataset, IterDataPipe):
                run.pipe_seed = self._draw_pipe_seed()
            if loader.seed is not None:
                run.base_seed = progress.seed_for(loader.seed, "pass")
            elif loader.persistent_workers and progress.worker_seed is not None:
                run.base_seed = progress.seed_for(progress.worker_seed, "pass")
            else:
                run.base_seed = draw_seed(loader.generator)
                if run.pipe_seed is not None and loader.num_workers and not is_pipe(loader.dataset):
                    draw_seed(loader.generator)  # As its workers start, torch draws a pipe seed that it never uses.
        if not loader.persistent_workers:
            return run.base_seed
        if progress.worker_seed is None:
            progress.worker_seed = run.base_seed
        return progress.worker_seed

    def _draw_pipe_seed(self, shared: bool = True) -> int:
        generator = self._loader.generator
        if self._loader.seed is not None:
            generator = torch.Generator().manual_seed(self._progress.seed_for(self._loader.seed, "pipe"))
        group = self._engine.quorum.group if shared and joined_ranks()[1] > 1 else None
        return share_seed_between_ranks(generator, group)

    def _carried(self) -> list[Checkpoint]:
        """The lanes of a new pass, from the states that the datasets had at the end of the pass before."""
        states = self._progress.carried["datasets"]
        return [Checkpoint(snapshot={"batches": 0, "dataset": state}) for state in states if state is not None]

    def _common(self, placement: Placement, worker_seed: int) -> tuple[Any, Any, Any, Any, int, Any]:
        """The arguments of a `Fetcher`."""
        loader, self._engine.user_code = self._loader, placement.user_code
        pool = None if placement.place == "processes" else self._engine.pool
        return loader.dataset, loader.collate_fn, placement.place, pool, worker_seed, init_fn_of(loader)

    def _start_workers(
        self, fetcher: Fetcher, lanes: int, flexible: bool, revive: Callable[[int, Any], Any]
    ) -> Prefetcher:
        executor, self._persistent = self._engine.executor(self._loader, fetcher, lanes, self)
        ahead = max(self._ahead, lanes)
        options: dict[str, Any] = {"memory": _DEVICE_BYTES} if isinstance(fetcher, DeviceFetcher) else {}
        self._prefetcher = Prefetcher(
            executor, ahead, self._loader.timeout, flexible=flexible, revive=revive, **options
        )
        self._tally.workers = self._prefetcher.times
        return self._prefetcher

    def give_up_workers(self) -> None:
        """A newer iterator takes the persistent workers. If this one goes on, it starts its own."""
        if self._prefetcher is not None:
            lanes = self._prefetcher.executor.lanes
            self._prefetcher.executor = self._engine.new_executor(self._loader, self._fetcher, lanes)
            self._prefetcher.stop()
            self._persistent = False

    def _get(self, prefetcher: Prefetcher) -> tuple[int, Any, Any, Outcome]:
        try:
            return prefetcher.get()
        except BaseException:  # A timeout, or Ctrl-C.
            prefetcher.stop()
            raise

    def _fail(self, error: BaseException) -> BaseException:
        """No worker outlives an error, since its traceback may keep this iterator alive for long."""
        if self._prefetcher is not None and not self._persistent:
            self._prefetcher.stop()
        return error

    def _moved(self, mover: Mover, batch: Any) -> Any:
        """The next batch's copy starts now, and runs while the training uses this one."""
        batch = timed(self._tally.stages, "copying", mover.deliver, batch)
        if self._prefetcher is not None:
            self._prefetcher.change_next(mover.start)
        return batch

    def _first_delivery(self) -> None:
        self._delivered, self._tally.first = True, self._tally.first or self._tally.spent()
        self._progress.loaded, self._progress.carried = None, nothing_carried()

    def _end(self, others_go_on: bool = False) -> Any:
        """The pass has run out. A resumed one that had nothing left gives way to the next."""
        run = self._pass
        rolls = run.resumed and not (self._delivered or run.pinned or others_go_on)
        self._first_delivery()
        self._progress.finish(run, self._holders)
        run.closed = True
        self.close()
        if not rolls:
            raise StopIteration
        self._begin_pass()
        return next(self)

    def close(self) -> None:
        """End the workers now, rather than when this iterator is dropped."""
        self._tally.stop()
        prefetcher, self._prefetcher, self._over = self._prefetcher, None, True
        if prefetcher is not None and not self._persistent:
            prefetcher.executor.stop()
        if self._mover is not None:
            self._mover.close()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # At exit, modules may be gone already.
            self.close()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getstate__(self) -> Any:
        raise TypeError("A loader's iterator cannot be pickled. Save `loader.state_dict()` instead.")
