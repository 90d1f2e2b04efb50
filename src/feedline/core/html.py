"""The first rows of a dataset as a table for notebooks. All text is escaped."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Callable, Mapping

from feedline.core.deferred import is_pil_image

ROWS = 5
_THUMBNAIL, _CHARACTERS = 96, 120


def shortened(value: object, most: int = _CHARACTERS) -> str:
    """The value as text of at most so many characters."""
    text = value if isinstance(value, str) else repr(value[:most] if isinstance(value, list | bytes) else value)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _cell(value: object) -> str:
    if not is_pil_image(value):
        return html.escape(shortened(value))
    small = (value.point(lambda level: level / 256) if value.mode.startswith("I;16") else value).convert("RGBA")
    small.thumbnail((_THUMBNAIL, _THUMBNAIL))
    small.save(file := io.BytesIO(), "PNG")
    source = base64.b64encode(file.getvalue()).decode()
    return f'<img src="data:image/png;base64,{source}" title="{value.width} x {value.height}">'


def table(title: str, headers: Mapping[str, str], length: int, row: Callable[[int], Mapping[str, object]]) -> str:
    """`headers` has a note for each column. A row that cannot be read shows its error."""
    heads = (
        f"<th>{html.escape(name)}<br><small>{html.escape(shortened(note, 40))}</small></th>"
        for name, note in headers.items()
    )
    lines = [f"<caption>{html.escape(title)}</caption><tr>{''.join(heads)}</tr>"]
    for index in range(min(length, ROWS)):
        try:
            cells = "".join(f"<td>{_cell(value)}</td>" for value in row(index).values())
        except (OSError, ValueError) as error:
            cells = f'<td colspan="{len(headers)}">{html.escape(str(error))}</td>'
        lines.append(f"<tr>{cells}</tr>")
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(lines)}</table>'
