"""What a command has found."""

from __future__ import annotations

from typing import Any, NamedTuple


class Report(NamedTuple):
    facts: dict[str, Any]  # For --json.
    lines: list[str]  # For people.
