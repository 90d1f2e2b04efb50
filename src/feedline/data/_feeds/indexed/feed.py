"""The feed of a map-style dataset."""

from __future__ import annotations

from feedline.core.digest import digest
from feedline.core.indexed import Indexed, Planning, Traits
from feedline.core.user_code.held_generators import HeldState
from feedline.data._feeds.hooks import has_hooks
from feedline.data._feeds.indexed.batches import IndexedBatches
from feedline.data._feeds.indexed.planner import plan
from feedline.data._feeds.indexed.sampling import Sampling
from feedline.data._feeds.indexed.sources import CalledSource
from feedline.data._loader.explain import same_for_any_worker_count
from feedline.data._loader.feed import Description, Feed, Identity, SamplerIdentity
from feedline.data._loader.passes import Pass, State
from feedline.data._loader.placement import Placement, place_work
from feedline.data._loader.protocols import Indexable
from feedline.data._loader.settings import Settings
from feedline.data._loader.workers import Workers


class IndexedFeed(Feed[Indexable[object]]):
    options = frozenset({"on_error", "device_cache"})
    _planned: tuple[Indexed, Placement] | None = None
    _identity: tuple[str, SamplerIdentity] | None = None  # Of the planned data, and of the sampler.

    def plan(self, settings: Settings, anew: bool = True) -> tuple[Indexed, Placement]:
        """A plan of the dataset, and where it runs. Unless `anew`, the last one serves while nothing has changed."""
        if not anew and self._planned is not None and self.resources.planning.is_current():
            return self._planned
        planning = self.resources.planning_for(settings)
        planning.collated, planning.live = settings.collates_by_default, settings.num_workers == 0
        source = plan(self.dataset, planning.restart())
        traits = source.traits()
        if not settings.batched or has_hooks(self.dataset):
            traits += Traits(user_code=CalledSource(self.dataset).traits().user_code)
        placement = place_work(settings, traits)
        if (there := planning.destination) is not None:
            there.drop_copies()
            can_work_there = not placement.user_code and placement.place != "processes"
            there.works_there = bool(there.budget or there.share) and can_work_there
        if planning.outdated:
            return self.plan(settings)
        self._planned, self._identity = (source, placement), None
        return self._planned

    def open(self, settings: Settings, run: Pass, workers: Workers) -> IndexedBatches:
        return IndexedBatches(self, self.plan, settings, run, workers)

    def identity(self, settings: Settings) -> Identity:
        sampling = Sampling.of(settings)
        if self._identity is None:
            source = plan(self.dataset, Planning()) if self._planned is None else self._planned[0]
            self._identity = digest(source.identity()), sampling.identity()
        return Identity(*self._identity, None if sampling.elastic else list(self.ranks(settings)))

    def split(self, settings: Settings) -> tuple[int, int] | None:
        return Sampling.of(settings).split

    def has_user_state(self, settings: Settings) -> bool:
        return has_hooks(self.dataset) or has_hooks(Sampling.of(settings).sampler)

    def hooks_need_a_pass(self, settings: Settings) -> bool:
        return has_hooks(Sampling.of(settings).sampler) or (has_hooks(self.dataset) and settings.num_workers == 0)

    def save(self, settings: Settings) -> State:
        seed = getattr(Sampling.of(settings).seeded, "seed", None)
        return {"sampler_seed": None if seed is None else int(seed)}

    def forget(self) -> None:
        self._planned = self._identity = None

    def load(self, settings: Settings, state: State) -> None:
        if state["sampler_seed"] is not None and (sampler := Sampling.of(settings).seeded) is not None:
            sampler.seed = state["sampler_seed"]

    def describe(self, settings: Settings) -> Description:
        source, placement = self.plan(settings)
        sampling = Sampling.of(settings)
        holds = bool(placement.user_code and HeldState(self.dataset, settings.collate_fn))
        promises = {
            "each sample once": _once(sampling),
            "torch's order": "yes" if settings.order_seed is None else f"no: seed={settings.seed} fixes the order",
            "same for any worker count": same_for_any_worker_count(placement, holds),
            "exact resume": _resume(sampling, settings, placement, holds and not has_hooks(self.dataset)),
            "resume on other ranks": "yes" if sampling.elastic else "no: that needs a DistributedSampler",
        }
        return Description(source.traits().notes, placement, promises)


def _once(sampling: Sampling) -> str:
    sampler = sampling.sampler
    verdict = "yes"
    if sampling.draw is None or getattr(sampler, "replacement", False) or hasattr(sampler, "weights"):
        verdict = f"as {type(sampler).__name__} decides"
    elif sampling.distributed and not sampler.drop_last and getattr(sampler, "pad", True):
        verdict = "yes, but for the padding that evens out the ranks (see pad=False)"
    drops = sampling.drop_last or getattr(sampler, "drop_last", False)
    return f"{verdict}; drop_last leaves out the remainder" if drops else verdict


def _resume(sampling: Sampling, settings: Settings, placement: Placement, holds_unsaved: bool) -> str:
    if holds_unsaved:
        return "no, if user code draws from the generator that it holds: save that in the dataset's state_dict"
    if placement.user_code and placement.place == "threads":
        return "no, if user code draws: threads share the global generators"
    verdict, name = "yes", type(sampling.sampler).__name__
    if sampling.draw is None and has_hooks(sampling.sampler):
        verdict += f", through {name}.state_dict"
    elif sampling.draw is None:
        verdict += f", by replaying {name}'s indices, which is checked"
    if settings.order_seed is None:
        verdict += "; later epochs follow torch's generator, unless there is a seed="
    return verdict
