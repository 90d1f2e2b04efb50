"""Where one copy of a user's iterable dataset is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from feedline.core.user_code.generators import Snapshot
from feedline.data._feeds.hooks import has_hooks
from feedline.data._loader.passes import State


class HookStates(NamedTuple):
    """What the hooks of the dataset and of its iterator gave after so many batches."""

    batches: int = 0
    dataset: object = None
    iterator: object = None
    generators: Snapshot | None = None  # The global ones at that moment.
    ran_out: bool = False
    samples: int = 0

    def to_json(self) -> State:
        return self._asdict() | {"generators": self.generators and self.generators.to_json()}

    @classmethod
    def from_json(cls, saved: State) -> HookStates:
        drawn = saved.get("generators")
        return cls(**saved)._replace(generators=Snapshot.from_json(drawn) if drawn else None)


class CopyCursor(NamedTuple):
    """To get here, load the `snapshot` if there is one, and replay from there up to `batches`."""

    batches: int = 0
    done: bool = False
    first: str | None = None  # The digest of its first batch.
    snapshot: HookStates | None = None
    sharded: bool = False  # Whether the dataset may know which worker it is in.
    samples: int = 0  # Version 1 states do not say.

    def to_json(self) -> State:
        return self._asdict() | {"snapshot": self.snapshot and self.snapshot.to_json()}

    @classmethod
    def from_json(cls, saved: State) -> CopyCursor:
        fields = {name: saved[name] for name in cls._fields if name in saved}
        return cls(**fields)._replace(snapshot=saved["snapshot"] and HookStates.from_json(saved["snapshot"]))


def carried_over(dataset: object, cursors: Sequence[CopyCursor], in_workers: bool) -> State:
    """The states in which a finished pass leaves the copies of the dataset for the next."""
    carried = []
    for snapshot in (cursor.snapshot for cursor in cursors if cursor.snapshot is not None):
        # One that is its own iterator can take its state only after `__iter__`, so it is then opened once more.
        own = snapshot.iterator if has_hooks(dataset) and snapshot.dataset is None else None
        drawn = snapshot.generators if in_workers else None
        carried.append(HookStates(0, snapshot.dataset, own, drawn, ran_out=own is not None).to_json())
    return {"snapshots": carried}
