"""Whether a loader may go on from a saved state."""

from __future__ import annotations

from typing import Any

STATE_VERSION = 1


def check_version(state: dict[str, Any]) -> None:
    version = state.get("version")
    if version is None:
        raise ValueError("This state was not saved by a feedline loader.")
    if version != STATE_VERSION:
        raise ValueError(f"This state has version {version}; upgrade feedline.")


def check_agreement(state: dict[str, Any], ours: dict[str, Any]) -> None:
    """`ours` has the loader's data, sampler and ranks. Ranks are None where any rank may load the state."""
    if state["data"] != ours["data"]:
        raise ValueError(
            "This state was saved on other data: a file has changed, or the dataset's kind, size, split or steps."
        )
    if state["sampler"] != ours["sampler"]:
        raise ValueError(f"This state was saved with another sampler: {state['sampler']}, not {ours['sampler']}.")
    if state["ranks"] == ours["ranks"]:
        return
    if None in (state["ranks"], ours["ranks"]):
        raise ValueError("Only one of this state and this loader is split by node. Split both, even on 1 rank.")
    (rank, world), (our_rank, our_world) = state["ranks"], ours["ranks"]
    raise ValueError(
        f"This state belongs to rank {rank} of {world}, not to rank {our_rank} of {our_world}. Save one for "
        "each rank (in Lightning, add feedline.integrations.lightning.LoaderStates), or use "
        "a DistributedSampler or a shuffled Parquet stream, whose state any rank can load."
    )
