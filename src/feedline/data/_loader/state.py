"""A loader's state: what it holds, the form in which users get it, and whether a loader may go on from it."""

from __future__ import annotations

import copy
import json
import math
import re

from feedline.core.host import rank_and_world_size
from feedline.core.reshuffled import Reshuffled
from feedline.core.user_code import generators
from feedline.data._loader.epochs import Epochs
from feedline.data._loader.feed import Feed, Identity, SamplerIdentity, own_generators
from feedline.data._loader.passes import State
from feedline.data._loader.settings import Settings

STATE_VERSION = 2


def save(feed: Feed[object], settings: Settings, epochs: Epochs) -> State:
    if epochs.loaded is not None:
        body = epochs.loaded
    else:
        body, own = epochs.state(feed.holders(settings)), own_generators(settings)
        if body["pass"] is None and epochs.current is not None and epochs.current.batches is not None:
            own = list(map(epochs.current.batches.generator_at_end, own))
        body |= {"generators": [generators.pack_state(generator.get_state()) for generator in own]}
        body |= feed.save(settings)
    body = (
        body
        | {"seed": settings.seed, "seed_fixes_order": settings.order_seed is not None}
        | feed.identity(settings)._asdict()
    )
    return {"version": STATE_VERSION, "epoch": epochs.number, _entry_name(feed, settings): _packed(body)}


def _entry_name(feed: Feed[object], settings: Settings) -> str:
    """`torch.distributed.checkpoint` keeps one rank's value for each name, so states that differ need their own."""
    same_on_all_ranks = (
        settings.given_seed is not None
        and feed.identity(settings).ranks is None
        and not (feed.has_user_state(settings) or own_generators(settings))
    )
    return f"seed {settings.given_seed}" if same_on_all_ranks else f"rank {rank_and_world_size()[0]}"


def _packed(body: State) -> str | tuple[State]:
    """One value that `torch.distributed.checkpoint` does not look into.

    It would take dicts and lists apart, and then load only the parts that the state of a new loader has too.
    """
    return json.dumps(body, separators=(",", ":")) if _is_json(body) else (copy.deepcopy(body),)


def _is_json(value: object) -> bool:
    """Whether JSON would give it back with the same types, which need not hold for what a user's hook returns."""
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return math.isfinite(value) if type(value) is float else value is None or type(value) in (bool, int, str)


def load(state: State, feed: Feed[object], settings: Settings) -> tuple[Epochs, int | None, bool]:
    """The epochs to go on with, the seed of the loader that saved the state, and whether that fixed its order."""
    feed.forget()
    body = _unpacked(state, feed, settings)
    _check_agreement(Identity(body["data"], body["sampler"], body["ranks"]), feed.identity_for(settings, body))
    feed.resources.stop_workers()
    for generator, saved in zip(own_generators(settings), body["generators"], strict=False):
        generator.set_state(generators.unpack_state(saved))
    feed.load(settings, body)
    return Epochs.load(body, feed.holders(settings)), body["seed"], body["seed_fixes_order"]


def _unpacked(state: State, feed: Feed[object], settings: Settings) -> State:
    version = state.get("version")
    if version == 1:
        foreign = not all(isinstance(holder, Reshuffled) for holder in feed.holders(settings))
        return _from_version_1(copy.deepcopy(state), foreign)
    if version is not None and version != STATE_VERSION:
        raise ValueError(f"This state has version {version}; upgrade feedline.")
    entries = [value for name, value in state.items() if name.startswith(("rank ", "seed "))]
    if version is None or not entries:
        raise ValueError("This state was not saved by a feedline loader.")
    entry = state.get(_entry_name(feed, settings), entries[0])
    return json.loads(entry) if isinstance(entry, str) else copy.deepcopy(entry[0])


def _from_version_1(old: State, has_foreign_holders: bool) -> State:
    """Version 1 kept each kind of dataset's cursor in fields of the pass, and moved the holders' own epochs on."""
    snapshots = [{"dataset": state} for state in old["carried"]["datasets"] if state is not None]
    body = old | {"reshuffles": [0] * len(old["epochs"]), "global_generators": None, "seed_fixes_order": True}
    body["sampler"] = old["sampler"] and _sampler_from_version_1(old["sampler"])
    body["carried"] = {"sampler": old["carried"]["sampler"], "snapshots": snapshots}
    if old["ending"] is not None:
        body["ending"] = old["ending"] | {"ends_with_loop": has_foreign_holders}
    if (run := old["pass"]) is not None:
        cursor = {name: run.pop(name) for name in ("order", "lanes", "turn", "skipped")}
        run |= {"cursor": cursor, "keyed_by_rank": True}
    return body


def _sampler_from_version_1(text: str) -> SamplerIdentity:
    """Version 1 knew a sampler by a line of text."""
    if found := re.fullmatch(r"(?:(.*) in )?batches of (\d+|None)", text):
        return {"class": found[1], "batch_size": None if found[2] == "None" else int(found[2])}
    kind, dealt_in, settings = re.findall(r"(\w+)(?:, dealt in batches of (\d+))? (\w+)$", text)[0]
    return {"kind": kind, "dealt_in": int(dealt_in) if dealt_in else None, "settings": settings}


def _check_agreement(saved: Identity, ours: Identity) -> None:
    if saved.data != ours.data:
        raise ValueError(
            "This state was saved on other data: a file has changed, or the dataset's kind, size, split or steps."
        )
    if saved.sampler != ours.sampler:
        raise ValueError(f"This state was saved with another sampler: {saved.sampler}, not {ours.sampler}.")
    if saved.ranks == ours.ranks:
        return
    if saved.ranks is None or ours.ranks is None:
        raise ValueError("Only one of this state and this loader is split by node. Split both, even on 1 rank.")
    (rank, world), (our_rank, our_world) = saved.ranks, ours.ranks
    raise ValueError(
        f"This state belongs to rank {rank} of {world}, not to rank {our_rank} of {our_world}. Save one for "
        "each rank (in Lightning, add feedline.integrations.lightning.LoaderStates), or use "
        "a DistributedSampler or a shuffled Parquet stream, whose state any rank can load."
    )
