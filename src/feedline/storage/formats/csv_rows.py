"""Python's CSV parser, without its limit of 128 KB on a cell.

`csv.field_size_limit` would change that limit for the whole process. The parser keeps the limit in its module, so
this loads a second instance of the module, which no other code sees.
"""

from __future__ import annotations

import csv
import importlib.util
from collections.abc import Iterable
from typing import TYPE_CHECKING

from feedline.storage.limits import LONGEST_LINE

if TYPE_CHECKING:
    from _csv import Reader

_spec = importlib.util.find_spec("_csv")
assert _spec is not None and _spec.loader is not None
_parser = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_parser)
_parser.field_size_limit(LONGEST_LINE)

ERRORS: tuple[type[Exception], ...] = (csv.Error, _parser.Error, ValueError)


def reader(lines: Iterable[str], **options: object) -> Reader:
    """As `csv.reader`. The names of dialects are looked up in `csv`, where the user registers them."""
    if isinstance(name := options.get("dialect"), str):
        options["dialect"] = csv.get_dialect(name)
    return _parser.reader(lines, **options)
