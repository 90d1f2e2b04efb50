"""Keeping a loader in step with Lightning's training loop, so that a resumed run equals the uninterrupted one.

Lightning's epoch need not be one pass: it may end earlier, go round a short loader, or outlast it. Lightning may also
read a batch ahead, and from some checkpoints it loads no loader's state.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, NoReturn, TypeVar

from torch.utils.data import get_worker_info

from feedline.core.reshuffled import Reshuffled
from feedline.core.user_code import generators
from feedline.data import DataLoader
from feedline.data._loader.epochs import Epochs, note_of
from feedline.data._loader.feed import own_generators
from feedline.data._loader.hosts import RECORD
from feedline.data._loader.iterator import LoaderIterator
from feedline.data._loader.passes import Pass, State
from feedline.integrations._bookmarks import Bookmark, bookmark
from feedline.integrations._lightning_fit import Fit, Restart, Saved, samplers_given_the_epoch

T = TypeVar("T")


class _Lead(NamedTuple):
    """How far a stream's epoch is ahead of our count, and how often it had been set when that was so."""

    epochs: int = 0
    epochs_set: int = 0


# It goes with the stream, since a module may make a new loader of one stream for each epoch.
_leads: weakref.WeakKeyDictionary[Reshuffled, _Lead] = weakref.WeakKeyDictionary()


@dataclass
class _Record:
    """What a checkpoint needs besides the loader's own state."""

    epoch: int  # Lightning's epoch, as an uninterrupted run counts it.
    counted: int  # What Lightning took it to be.
    went_round: bool = False  # Whether the loader has run out in this epoch, and has been started again.
    lead: int = 0  # How far a stream's own epoch is ahead of our count.
    carried: State | None = None  # The states of the user's objects, if the epoch has ended in the middle of a pass.
    # The states of the user's generators. Lightning stops before the draw that the end of a `for` loop would make.
    generators: list[str] | None = None


def batches_for(package: str, loader: DataLoader[T]) -> Iterator[T] | None:
    """The loader's batches for this package's training loop, or None unless that loop is the caller."""
    if get_worker_info() is not None:  # A forked worker has its parent's stack.
        return None
    try:
        fit = Fit.asking(package)
    except (AttributeError, LookupError) as error:
        problem = f"feedline cannot follow the training loop of this version of {package} ({error!r})"
        if loader._epochs.loaded is not None:
            return _raising(RuntimeError(f"{problem}, so it cannot resume exactly. Use Lightning 2.6."))
        warnings.warn(f"{problem}, so a checkpoint may not resume exactly. Use Lightning 2.6.", stacklevel=4)
        return None
    if fit is None:
        return None
    follower = loader._host
    if not (isinstance(follower, _Follower) and follower.steps is fit.steps):
        follower = _Follower(fit)
    try:
        return follower.iterate(loader, fit)
    except ValueError as error:  # The checkpoint's state is not this loader's.
        return _raising(error)


def _raising(error: Exception) -> Iterator[NoReturn]:
    """If `iter` raises, Lightning fails in cleaning up, and shows that error in place of ours."""
    yield from ()
    raise error


class _Follower:
    """One loader's place in one trainer's loop. It keeps neither alive."""

    def __init__(self, fit: Fit) -> None:
        self.steps = fit.steps
        self._record: _Record | None = None
        self._saved: Saved | None = None  # Until the first epoch after a resume has been entered.
        self._has_resumed = False  # If so, Lightning's count of the epochs may be off.
        self._run: Pass | None = None
        self._combining: weakref.ref[object] | None = None
        self._is_empty = False  # Whether the running epoch has no step left.
        # When an epoch last began: the count of all steps so far, and the epoch and attempt of its first pass.
        self._began: tuple[int, int, int] | None = None
        self._bookmarks: dict[int, tuple[Bookmark, _Record]] = {}  # By the steps of this epoch before them.

    def iterate(self, loader: DataLoader[T], fit: Fit) -> Iterator[T]:
        """Lightning calls `iter` before the first epoch's hooks, so a pass begins at its first batch.

        Without a seed it begins here instead, to take from torch's generator in the same order as torch's loader.
        """
        self._saved = None  # If Lightning has not read the first iterator after a resume, that epoch has ended.
        self._resume(loader, fit)
        loader._host = self
        begun = self._begin(loader, fit) if loader.seed is None and not fit.has_checkpoint else None
        return self._batches(loader, fit, begun, _epochs_of_holders(loader))

    def _batches(
        self, loader: DataLoader[T], fit: Fit, batches: LoaderIterator | None, epochs: list[int | None]
    ) -> Iterator[T]:
        if batches is not None:
            has_state = loader._host is not self or fit.has_checkpoint
            if has_state or epochs != _epochs_of_holders(loader):  # The pass was begun too soon.
                batches.close()
                batches = self._combining = None
            if has_state:
                self._record = self._run = None
        if batches is None:
            self._resume(loader, fit)
        loader._host, had_checkpoint = self, fit.has_checkpoint
        # A batch that is read ahead is fetched before Lightning has added a checkpoint's steps to its count.
        saved = self._saved
        uncounted = saved.steps if saved and saved.restart is not Restart.NEW_EPOCH and fit.reads_ahead else 0
        if batches is None and (batches := self._begin(loader, fit)) is None:
            return
        run = batches._pass
        while True:
            assert self._record is not None
            self._record.counted = fit.epoch
            if fit.fetches_for_steps:
                self._mark(loader, run, max(fit.fetched, uncounted), at_once=fit.reads_ahead)
            try:
                batch = next(batches)
            except StopIteration:
                return
            yield batch
            del batch
            if not had_checkpoint and (had_checkpoint := fit.has_checkpoint) and fit.saved().restart is Restart.GOES_ON:
                warnings.warn(
                    "The loader starts over, since estimated_stepping_batches made Lightning read a batch before the "
                    "checkpoint. To resume exactly, use trainer.max_steps in its place.",
                    stacklevel=2,
                )

    def _mark(self, loader: DataLoader[T], run: Pass | None, step: int, at_once: bool) -> None:
        assert self._record is not None
        if step not in self._bookmarks:
            kept = {number: mark for number, mark in self._bookmarks.items() if number == step - 1}
            self._bookmarks = kept | {step: (bookmark(loader, run, at_once), replace(self._record))}

    # Beginning a pass

    def _begin(self, loader: DataLoader[T], fit: Fit) -> LoaderIterator | None:
        """None where the uninterrupted run's iterator would have no batch left."""
        if self._combining is None or self._combining() is not fit.combining:
            self._combining, self._bookmarks, self._is_empty = weakref.ref(fit.combining), {}, False
            if not self._enter_epoch(loader, fit):
                return None
        elif self._is_empty:
            return None
        else:
            assert self._record is not None
            self._record.went_round = True
            if loader._epochs.loaded is None or loader._epochs.loaded["pass"] is None:
                self._place_pass(loader, fit, *self._next_pass(loader))
        batches = loader._get_iterator()
        self._run = batches._pass
        return batches

    def _enter_epoch(self, loader: DataLoader[T], fit: Fit) -> bool:
        """Whether the first iterator of this epoch has batches."""
        saved, self._saved, record, loaded = self._saved, None, self._record, loader._epochs.loaded
        restart = Restart.NEW_EPOCH if saved is None else saved.restart
        if record is None:
            self._record = _Record(fit.epoch, fit.epoch)
            if loaded is None:  # Else the user has loaded a state, and the pass is the one that it holds.
                self._start_epoch(loader, fit, self._record, None)
        elif restart is Restart.ONLY_ENDS and fit.place_of(loader) is not None:
            self._is_empty = True
        elif restart is Restart.GOES_ON and saved and loaded and (saved.steps or _is_at_start(loaded)):
            loader._epochs = Epochs.load(loaded, loader._holders())  # Lightning has given samplers its own count.
            self._note_lead(loader, record.lead)
            self._set_samplers(loader, fit, record.epoch)
            # Without a length, the epoch ends when each loader has run out once, and Lightning has forgotten which has.
            return loaded["pass"] is not None and not (record.went_round and fit.cycles and fit.reads_ahead)
        else:
            moves = restart is Restart.NEXT_EPOCH or record.counted != fit.epoch
            self._record = _Record(record.epoch + moves if self._has_resumed else fit.epoch, fit.epoch)
            self._start_epoch(loader, fit, self._record, record.carried, is_early=saved is not None)
        return not self._is_empty

    def _start_epoch(
        self, loader: DataLoader[T], fit: Fit, record: _Record, carried: State | None, is_early: bool = True
    ) -> None:
        """An iterator that `is_early` may be read before Lightning has given the samplers their epoch."""
        if is_early and fit.reads_ahead and record.epoch:
            for sampler in samplers_given_the_epoch(loader):
                sampler.set_epoch(record.epoch)
        self._set_samplers(loader, fit, record.epoch)
        place, steps = max(self._next_pass(loader), (record.epoch, 0)), self.steps.total.processed
        if self._began is not None and self._began[0] == steps:  # Lightning has dropped an iterator, and asks again.
            place = max(self._began[1:], (record.epoch, 0))
        self._began = (steps, *place)
        self._place_pass(loader, fit, *place, carried)

    def _set_samplers(self, loader: DataLoader[T], fit: Fit, epoch: int) -> None:
        """Put Lightning's count right, unless the user has set another."""
        for sampler in samplers_given_the_epoch(loader):
            if epoch != fit.epoch and note_of(sampler).epoch in (None, fit.epoch):
                sampler.set_epoch(epoch)

    def _next_pass(self, loader: DataLoader[T]) -> tuple[int, int]:
        """The epoch and attempt that follow our last pass. Passes that the user makes in between do not count."""
        if (run := self._run) is None:
            return loader._epochs.coming, loader._epochs.next_attempt
        return (run.epoch.number + 1, 0) if run.finished else (run.epoch.number, run.attempt + 1)

    def _place_pass(
        self, loader: DataLoader[T], fit: Fit, number: int, attempt: int, carried: State | None = None
    ) -> None:
        assert self._record is not None
        epochs = loader._epochs
        if epochs.is_chosen:
            number, attempt = epochs.coming, 0
        if epochs.loaded is not None or (number, attempt) != (epochs.coming, epochs.next_attempt):
            loader._early = None
            epochs.go_to(number, attempt, carried)
        if isinstance(stream := loader.dataset, Reshuffled):
            # Ranks may go round their shares at different steps, so there only Lightning's epochs deal the rows anew.
            count, lead = number if fit.is_alone else self._record.epoch, _leads.get(stream, _Lead())
            now = note_of(stream).epoch or 0  # type: ignore[arg-type]
            self._record.lead = lead.epochs if lead.epochs_set == stream.epochs_set else now - count
            if now != count + self._record.lead:
                stream.set_epoch(count + self._record.lead)  # type: ignore[attr-defined]
            self._note_lead(loader, self._record.lead)

    def _note_lead(self, loader: DataLoader[T], epochs: int) -> None:
        if isinstance(loader.dataset, Reshuffled):
            _leads[loader.dataset] = _Lead(epochs, loader.dataset.epochs_set)

    # Checkpoints

    def state(self, loader: DataLoader[T]) -> State:
        run, record, epochs = self._run, self._record, loader._epochs
        # When the loop is over, the user may go on with the loader alone.
        is_over = self._combining is None or self._combining() is None
        if record is None or (is_over and (epochs.current is not run or epochs.is_chosen)):
            return loader._state()
        now = self.steps.current
        has_ended = self.steps.is_last_batch and now.ready == now.processed
        if not has_ended and now.processed in self._bookmarks:
            mark, record = self._bookmarks[now.processed]
            return mark() | {RECORD: asdict(record)}
        state = bookmark(loader, run)()
        if has_ended and run is not None and run.batches is not None:
            own = [generators.pack_state(each.get_state()) for each in own_generators(loader._settings())]
            record = replace(record, generators=own, carried=None if run.finished else run.batches.carry())
        return state | {RECORD: asdict(record)}

    def _resume(self, loader: DataLoader[T], fit: Fit) -> None:
        """Take note of a checkpoint, and load our state from it where Lightning has not."""
        if self._record is not None or not fit.has_checkpoint:
            return
        saved = fit.saved()
        if (place := fit.place_of(loader)) is not None and place < len(saved.unloaded) and saved.unloaded[place]:
            state, saved.unloaded[place] = saved.unloaded[place], {}
            if saved.restart is Restart.NEW_EPOCH:
                _load_if_it_fits(loader, fit, state)
            else:
                loader.load_state_dict(state)
            loader._host = self
        if (loaded := loader._epochs.loaded) is None:
            return
        self._saved, self._has_resumed = saved, True
        self._record = _Record(**loader._host_record) if loader._host_record else _guess_record(loader, loaded, saved)
        self._note_lead(loader, self._record.lead)
        for generator, packed in zip(own_generators(loader._settings()), self._record.generators or (), strict=False):
            generator.set_state(generators.unpack_state(packed))


def _epochs_of_holders(loader: DataLoader[T]) -> list[int | None]:
    return [note_of(holder).epoch for holder in loader._holders()]


def _is_at_start(loaded: State) -> bool:
    return loaded["pass"] is not None and loaded["pass"]["batches"] == 0


def _load_if_it_fits(loader: DataLoader[T], fit: Fit, state: State) -> None:
    """Between two epochs Lightning loads no state, so the user is free to have changed the data or the seed."""
    if fit.reloads or not (
        fit.is_alone or fit.keeps_each_rank or loader._feed.identity(loader._settings()).ranks is None
    ):
        return  # Each epoch has a new loader, or only rank 0 could load the state.
    seed, notes = loader._settings().given_seed, [(holder, note_of(holder)) for holder in loader._holders()]
    with contextlib.suppress(ValueError):
        loader.load_state_dict(state)
    loader.seed = loader.seed if seed is None else seed
    for holder, note in notes:
        if note.epoch is not None and not (holder is loader.dataset and isinstance(holder, Reshuffled)):
            holder.set_epoch(note.epoch)


def _guess_record(loader: DataLoader[T], loaded: State, saved: Saved) -> _Record:
    """For a state from before the first step or from the first release, where each pass moved a stream's epoch on."""
    last = loaded["epoch"] - (loaded["pass"] is None and saved.steps > 0)
    epoch = min(last, saved.epochs - (saved.restart is Restart.NEW_EPOCH and saved.steps > 0))
    stream = note_of(loader.dataset).epoch if isinstance(loader.dataset, Reshuffled) else None  # type: ignore[arg-type]
    return _Record(epoch, epoch, lead=0 if stream is None else stream - loaded["epoch"])
