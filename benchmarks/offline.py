"""Hugging Face `datasets` beside ours: offline, quiet, and with caches that go when the run ends."""

import os
import shutil
import tempfile
from pathlib import Path

_SCRATCH = tempfile.TemporaryDirectory()
ROOT = Path(_SCRATCH.name)
os.environ.update(HF_HUB_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HOME=str(ROOT), FEEDLINE_CACHE=str(ROOT))
os.environ["HF_ENDPOINT"] = "http://127.0.0.1:9"

import datasets  # noqa: E402
import pyarrow as pa  # noqa: E402

import feedline.datasets  # noqa: E402

LIBRARIES = {"datasets": datasets, "feedline": feedline.datasets}
for library in LIBRARIES.values():
    library.disable_progress_bars()


def empty_folder():
    """The same one each time, so that both libraries write to memory that the system has used before."""
    shutil.rmtree(ROOT / "out", ignore_errors=True)
    (ROOT / "out").mkdir()
    return str(ROOT / "out")


def saved(name, table):
    """In batches of 1,000 rows, as `datasets` writes them."""
    feedline.datasets.Dataset(pa.Table.from_batches(table.to_batches(1000))).save_to_disk(ROOT / name)
    return lambda library: library.load_from_disk(str(ROOT / name))
