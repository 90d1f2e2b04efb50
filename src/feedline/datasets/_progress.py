"""Progress bars, for work that takes more than a moment."""

from __future__ import annotations

from tqdm.auto import tqdm

_enabled = True


def enable_progress_bars() -> None:
    """Show a bar for work that takes more than half a second, which is the default."""
    global _enabled
    _enabled = True


def disable_progress_bars() -> None:
    """Show no progress bars for tables."""
    global _enabled
    _enabled = False


def progress_bar(description: str, total: int | None = None) -> tqdm:
    return tqdm(desc=description, total=total, unit=" rows", delay=0.5, **{} if _enabled else {"disable": True})
