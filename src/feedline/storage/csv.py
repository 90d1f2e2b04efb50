"""CSV files as people save them."""

from __future__ import annotations

import functools
import os

import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import csv as arrow_csv

from feedline.storage.csv_layout import SAMPLE_BYTES, Layout, sniff


def layout_of(path: str | os.PathLike[str], encoding: str | None = None, separator: str | None = None) -> Layout:
    with pa.input_stream(path) as stream:
        return sniff(stream.read(SAMPLE_BYTES), os.fspath(path), encoding, separator)


def read_cells(path: str | os.PathLike[str], layout: Layout, *, header: bool = True) -> pa.Table:
    """Every cell as the text that it is, in columns named by their numbers. Empty rows are left out."""
    names = [str(number) for number in range(len(layout.header))]
    try:
        table = arrow_csv.read_csv(
            path,
            arrow_csv.ReadOptions(
                column_names=names,
                encoding=layout.encoding,
                skip_rows=layout.lines_above + (layout.header_lines if header else 0),
                use_threads=False,
            ),
            arrow_csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(" \t\x1a" + layout.separator) else "skip",
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except (pa.ArrowInvalid, UnicodeError) as error:
        raise ValueError(
            f"Cannot read {path} as {layout.encoding} with {layout.separator!r} between cells: {error}"
        ) from None
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in table.columns]
    return table.filter(functools.reduce(pc.or_, filled))
