"""Whether a result of `map` or `filter` may be kept for later calls. The `feedline` log says why not."""

from __future__ import annotations

import dataclasses
import logging

from feedline.datasets._formats.formatting import Format
from feedline.datasets._map.calls import Call
from feedline.datasets._map.fingerprint import Unprovable, fingerprint

log = logging.getLogger("feedline")


class Reuse:
    """A `given` fingerprint is the user's word that the function is the same, and is taken without a look at it."""

    def __init__(self, verb: str, call: Call, format: Format, given: str | None) -> None:
        self._subject = f"{verb} with {getattr(call.function, '__qualname__', type(call.function).__qualname__)}"
        self._given, self._values = given, ""
        self._code = call.function, call.fn_kwargs, format.options
        options = dataclasses.replace(call, function=len, fn_kwargs={})
        self._options = repr((options, format.type, format.columns, format.output_all_columns))

    def refuse(self, reason: str) -> None:
        log.info("The result of %s is not cached, because %s.", self._subject, reason)

    def key(self) -> list[object] | None:
        """Equal for two calls that give the same on the same data, or None if that cannot be shown."""
        if self._given is not None:
            return [self._options, str(self._given)]
        try:
            self._values, settings = fingerprint(self._code)
        except Unprovable as reason:
            self.refuse(f"{reason}. If the result is always the same, pass a new_fingerprint")
            return None
        return [self._options, self._values, settings]

    def missed(self, looked: bool) -> None:
        reason = "none is cached for this data, code and values" if looked else "load_from_cache_file is False"
        log.info("Computing the result of %s, because %s.", self._subject, reason)

    def _had_effects(self) -> bool:
        try:
            return fingerprint(self._code).values != self._values
        except Unprovable:
            return True

    def may_keep(self, drew: bool, wrote: bool) -> bool:
        """Now that the function has run: whether a later call would lose nothing by skipping it."""
        if not wrote:
            self.refuse("it returns nothing, so it is called for its effects")
        elif self._given is None and drew:
            self.refuse("it draws random numbers")
        elif self._given is None and self._had_effects():
            self.refuse("it changes a value that outlives the call")
        else:
            return True
        return False
