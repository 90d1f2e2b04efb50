"""What a saved state must agree on with the stream or the pipe that loads it.

Each step names its kind and the fields that decide its rows. Nothing here depends on a class's name or on a text that
is shown to users, so those can change freely.
"""

from __future__ import annotations

import inspect

from feedline.streams.first_release import SPELLINGS


class StepIdentity:
    """The identity of one step, or of the shards that a stream starts from.

    `kind` and the names of the `fields` are part of the saved format, so they never change. A field counts only if it
    is not None, so a new option refuses no state of those who do not set it. Raise `version` when a step's cursors come
    to mean something else, which refuses all its earlier states.

    >>> StepIdentity("batch", size=8)
    """

    def __init__(self, kind: str, /, version: int = 1, **fields: object) -> None:
        self.kind, self.version = kind, version
        self.fields = {name: value for name, value in fields.items() if value is not None}

    def encoded(self) -> object:
        """The plain values to take a digest of. What the first release knew keeps the form that it had there."""
        fields = {name: v.encoded() if isinstance(v, StepIdentity) else v for name, v in self.fields.items()}
        if self.version > 1 or (spell := SPELLINGS.get(self.kind)) is None:
            return [self.kind, self.version, sorted(fields.items())]
        known = spell(**{name: fields.pop(name, None) for name in inspect.signature(spell).parameters})
        return [known, sorted(fields.items())] if fields else known
