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


def _labelled(rows, **columns):
    return pa.table({"id": np.arange(rows), "label": np.random.default_rng(0).integers(0, 9, rows), **columns})


def many_columns(rows):
    return _labelled(rows, **{f"x{n}": row for n, row in enumerate(np.random.default_rng(0).random((498, rows)))})


def long_strings(rows):
    letters = np.random.default_rng(0).choice(np.frombuffer(b"etaoin shrdlu", "S1"), (rows, 100_000))
    return _labelled(rows, text=[row.tobytes().decode() for row in letters])


def nested(rows):
    turns = [[{"role": "user", "content": f"turn {t} of {n}"} for t in range(1 + n % 7)] for n in range(rows)]
    meta = [{"source": {"name": f"site{n % 9}", "year": n % 30}, "boxes": [[n / 7] * 4] * (n % 3)} for n in range(rows)]
    return _labelled(rows, turns=turns, meta=meta)
