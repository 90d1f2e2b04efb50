"""Arguments that take one column's name or several."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

Names = str | Sequence[str]


def listed(names: str | Iterable[str]) -> list[str]:
    """One name or several, as a list."""
    return [names] if isinstance(names, str) else list(names)


def checked(names: str | Iterable[str], present: Collection[str]) -> list[str]:
    """As `listed`, but it raises ValueError for a name that is not `present`."""
    wanted = listed(names)
    if missing := [name for name in wanted if name not in present]:
        raise ValueError(f"There is no column {missing[0]!r}. The columns are {list(present)}.")
    return wanted
