"""Tables for the benchmarks, the same every time."""

import numpy as np
import pyarrow as pa


def tokens(rows, ragged=False):
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *(rng.integers(20, 380, rows) if ragged else [200] * rows)])
    ids = pa.ListArray.from_arrays(offsets.astype(np.int32), rng.integers(0, 50_000, offsets[-1], np.int32))
    return pa.table({"input_ids": ids, "label": rng.integers(0, 9, rows)})


def records(rows):
    rng, words = np.random.default_rng(0), np.array([f"word{n}" for n in range(5000)])
    text = [" ".join(row) for row in rng.choice(words, (rows, 20)).tolist()]
    return pa.table({"id": np.arange(rows), "text": text, "score": rng.random(rows), "label": rng.integers(0, 9, rows)})
