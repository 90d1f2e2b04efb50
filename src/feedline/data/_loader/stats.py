"""What a pass has cost, and what to do about it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from time import perf_counter

from feedline.core.host import cores_here
from feedline.core.indexed import Planning, SlowPath
from feedline.core.timing import Stages
from feedline.data._loader.passes import Delivered
from feedline.data._loader.settings import Settings
from feedline.execution.prefetch import Times

_NEGLIGIBLE = 0.05  # The share of its time that training may wait without the loader being blamed.


@dataclass(frozen=True)
class Skipped:
    """A sample that `on_error="skip"` left out."""

    index: object
    error: str


@dataclass(frozen=True)
class Stats:
    """Of the running epoch, or else the last. `stages` are seconds of work, added up over the workers.

    A pipe is collated in its workers, so its short last batch counts as a full one.
    """

    samples: int
    batches: int
    seconds: float
    samples_per_second: float
    first_batch_seconds: float
    waiting_share: float
    stages: dict[str, float]
    cache_hits: int
    cache_misses: int
    verdict: str

    def __repr__(self) -> str:
        lines = [
            f"{self.samples:,} samples in {self.batches:,} batches and {self.seconds:.2f} s: "
            f"{self.samples_per_second:,.0f} a second",
            f"waiting for data: {self.waiting_share:.0%} of the time; first batch: {self.first_batch_seconds:.2f} s",
            *(f"  {name}: {seconds:.3f} s" for name, seconds in self.stages.items()),
        ]
        if self.cache_hits or self.cache_misses:
            lines.append(f"cache: {self.cache_hits:,} hits, {self.cache_misses:,} misses")
        return "\n".join([*lines, self.verdict])


def _counters(planning: Planning) -> tuple[int, int]:
    """A miss on the device goes on to the host's cache, so the misses are the host's if it has one."""
    caches = [cache for _, cache in planning.device_caches.values()]
    hits, misses = sum(cache.hits for cache in caches), sum(cache.misses for cache in caches)
    if planning.arena is None:
        return hits, misses
    host_hits, host_misses = planning.arena.hits_and_misses
    return hits + host_hits, max(host_misses, misses - host_hits)


def advice_on(user_code: tuple[SlowPath, ...]) -> list[str]:
    """For each part that is called as written, a sentence on what would make it quicker."""
    return [f"{name[0].upper()}{name[1:]} {advice}" for name, advice in user_code if advice]


def _advice(workers: int, slow_paths: list[str], cache_too_small: bool) -> str:
    advice, cores = slow_paths[:1], cores_here()
    if workers < cores:
        advice.append(f"Raise num_workers towards the {cores} cores.")
    if cache_too_small:
        advice.append("The cache is full: a larger cache= would save decoding.")
    return " ".join(advice) or 'Every core has a worker. More need other machines, as with executor="ray".'


class Tally:
    """Time is taken only where the training thread has to wait, which is once for a whole task of quick batches."""

    def __init__(self, planning: Planning) -> None:
        self._began, self._ended = perf_counter(), 0.0
        self._planning, self._counted = planning, _counters(planning)
        self.first = 0.0
        self.user_code: tuple[SlowPath, ...] = ()
        self.waited = 0.0  # For batches that the training thread makes itself.
        self.workers = Times()
        self.shares = defaultdict[str | None, float](float)  # The stages of some batches, which stand for all.
        self.stages = Stages()  # Those that are always timed, on the training thread.
        self._delivered = Delivered()
        self._start = self._delivered.position

    def begun(self, delivered: Delivered) -> None:
        self._delivered, self._start = delivered, delivered.position
        self.stages.here = self.stages.seconds["starting"] = self.spent()

    def spent(self) -> float:
        return (self._ended or perf_counter()) - self._began

    def stop(self) -> None:
        self._ended = self._ended or perf_counter()

    @property
    def _workers_in_stages(self) -> bool:
        """Whether `stages` has the workers' time and the wait for them, which a `Dispatcher` books under None."""
        return None in self.stages.seconds

    def _stages(self) -> dict[str, float]:
        stages = self.stages.seconds.copy()
        if not self._workers_in_stages:
            shares = self.shares if any(self.shares.values()) else {"loading": 1.0}
            for name, share in shares.items():
                stages[name] += (self.workers.worked + self.waited) * share / sum(shares.values())
        longest_first = sorted(stages.items(), key=lambda stage: -stage[1])
        return {name: seconds for name, seconds in longest_first if name and seconds > 0}

    def _hits_and_misses(self, planning: Planning) -> tuple[int, int]:
        hits, misses = _counters(planning)
        hits_before, misses_before = self._counted if planning is self._planning else (0, 0)
        return hits - hits_before, misses - misses_before

    def stats(self, settings: Settings, planning: Planning) -> Stats:
        slow_paths = advice_on(self.user_code)
        seconds, stages = self.spent(), self._stages()
        now = self._delivered.position
        batches, samples = now.batches - self._start.batches, now.samples - self._start.samples
        hits, misses = self._hits_and_misses(planning)
        waited = self.waited + self.stages.here + (0 if self._workers_in_stages else self.workers.waited)
        share = min(waited / seconds, 1)
        if share < _NEGLIGIBLE:
            verdict = "The training step is the bottleneck: the loader keeps up."
        elif self.first > waited / 2 and batches > 1:
            verdict = "Most of the wait was for the first batch."
            if slow_paths and settings.num_workers and not settings.persistent_workers:
                verdict += " persistent_workers=True saves starting the workers in each epoch."
        else:
            advice = _advice(settings.num_workers, slow_paths, bool(misses and planning.arena and planning.arena.full))
            verdict = f"The loader is the bottleneck, and most of all {next(iter(stages), 'reading')}. {advice}"
        return Stats(samples, batches, seconds, samples / seconds, self.first, share, stages, hits, misses, verdict)
