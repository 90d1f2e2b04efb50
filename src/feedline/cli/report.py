"""What a command has found."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Report(NamedTuple):
    facts: Mapping[str, object]  # For --json.
    lines: list[str]  # For people.
