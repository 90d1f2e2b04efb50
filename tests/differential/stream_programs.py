"""Chains of a stream's verbs, with pure and impure functions, read in many ways, beside the installed `datasets`.

The rows must be equal, and so must what the functions have noted. These differences are deliberate:

- A shuffle has another order, and so has a split among ranks or among torch's workers. The rows are then compared
  without their order, and no step that minds the order follows.
- `take` reads no row beyond its last, where `datasets` reads one. So a function before it notes no more than there.
- Two passes over one stream leave each other alone, so they are compared with passes over two streams.
- Rows that a function has given the same list each get their own, so an edit of one is no edit of the other.
- A function gets all the rows of a batch before a later one does, so it may have seen some beyond that one's error.
- Each lap of `repeat` mixes anew.
- Joined streams always get each other's columns. In `datasets`, a typed stream that is filtered does not.
- `set_epoch` leaves a stream without a shuffle in its order.
- In our loader, the batches are those that `datasets` gives without workers. A second pass shuffles and mixes anew.
- A resume loses no row of a shuffle's buffer, so it is compared with the pass that was not interrupted.
- `datasets` calls the functions of streams that are joined once more, to learn their types. So those keep no state.
"""

import collections
import functools
import importlib
import itertools
import json
import random
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import feedline
import feedline.datasets


class Broken(Exception):
    pass


def row_of(number):
    return {"id": number, "ids": [number] * (number % 3 + 1)}


# Sources. Each takes the library, the spans of ids that are its shards, and the list for notes.


def generator(library, spans, _):
    def rows(spans):
        for start, stop in spans:
            yield from map(row_of, range(start, stop))

    return library.IterableDataset.from_generator(rows, gen_kwargs={"spans": spans})


def typed_generator(library, spans, _):
    def rows(spans):
        return (row_of(number) for span in spans for number in range(*span))

    features = library.Features({"id": library.Value("int64"), "ids": library.List(library.Value("int64"))})
    return library.IterableDataset.from_generator(rows, features, {"spans": spans})


def noting_generator(library, spans, notes):
    def rows(spans):
        for number in itertools.chain.from_iterable(itertools.starmap(range, spans)):
            notes.append(f"made {number}")
            yield row_of(number)

    return library.IterableDataset.from_generator(rows, gen_kwargs={"spans": spans})


def table(library, spans, _):
    rows = list(map(row_of, range(spans[0][0], spans[-1][1])))
    return library.Dataset.from_list(rows).to_iterable_dataset(len(spans))


@functools.cache
def folder():
    return tempfile.TemporaryDirectory()


def files(kind, library, spans, _):
    paths = [Path(folder().name) / f"{start}-{stop}.{kind}" for start, stop in spans]
    for path, span in zip(paths, spans, strict=True):
        rows = list(map(row_of, range(*span)))
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, 7)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return library.load_dataset(kind, data_files=list(map(str, paths)), split="train", streaming=True)


SOURCES = {
    "generator": generator,
    "typed generator": typed_generator,
    "noting generator": noting_generator,
    "table": table,
    "parquet": functools.partial(files, "parquet"),
    "json": functools.partial(files, "json"),
}

# Verbs. Each takes the library, the stream, a small number and the list for notes.


def edit_in_place(_, stream, k, notes):
    def edit(row):
        row["ids"].append(k)
        return row

    return stream.map(edit)


def counter(_, stream, k, notes):
    count = k

    def number(row):
        nonlocal count
        count += 1
        return {"ids": [*row["ids"], count]}

    return stream.map(number)


def dedupe(_, stream, k, notes):
    seen = set()
    return stream.filter(lambda row: not (row["id"] // (k + 2) in seen or seen.add(row["id"] // (k + 2))))


def dedupe_in_two_steps(_, stream, k, notes):
    seen = set()
    fresh = stream.filter(lambda row: row["id"] % (k + 9) not in seen)
    return fresh.map(lambda row: seen.add(row["id"] % (k + 9)) or {})


class Previous:
    last = -1

    def __call__(self, row):
        result, self.last = {"ids": [*row["ids"], self.last]}, row["id"]
        return result


def carry(_, stream, k, notes):
    buffer = []

    def cut(batch):
        buffer.extend(itertools.chain.from_iterable(batch["ids"]))
        rows = [buffer[start : start + 3] for start in range(0, len(buffer) - 2, 3)]
        del buffer[: 3 * len(rows)]
        return {"id": [row[0] for row in rows], "ids": rows}

    return stream.select_columns(["id", "ids"]).map(cut, batched=True, batch_size=k + 2)


def noting(_, stream, k, notes):
    return stream.map(lambda row: notes.append(f"saw {row['id']}") or {})


def failing(_, stream, k, notes):
    def check(row):
        if row["id"] == 5 * k + 2:
            raise Broken
        return {}

    return stream.map(check)


def other(library, k, *more):
    return library.IterableDataset.from_generator(lambda: (row_of(1000 + n) | dict(more) for n in range(3 * k + 1)))


def mix(library, stream, k, _):
    strategy = ("first_exhausted", "all_exhausted", "all_exhausted_without_replacement")[k % 3]
    return library.interleave_datasets(
        [stream, other(library, k)], [0.7, 0.3] if k % 2 else None, k, stopping_strategy=strategy
    )


def retype(library, stream, k, _):
    features = library.Features({"id": library.Value("int32"), "ids": library.List(library.Value("int32"))})
    narrow = stream.select_columns(["id", "ids"])
    return narrow.cast(features) if k % 2 else narrow.map(lambda row: {"id": row["id"] + 1}, features=features)


BY_ROW = {
    "map": lambda _, d, k, n: d.map(lambda row: {"ids": [k, *row["ids"]]}),
    "map a column": lambda _, d, k, n: d.map(lambda n, by: {"id": n + by}, input_columns="id", fn_kwargs={"by": k}),
    "edit in place": edit_in_place,
    "filter": lambda _, d, k, n: d.filter(lambda row: row["id"] % (k + 2) != 1),
    "filter batches": lambda _, d, k, n: d.filter(
        lambda b: [n % 4 != 2 for n in b["id"]], batched=True, batch_size=k + 1
    ),
    "columns": lambda _, d, k, n: d.rename_column("id", "x").select_columns(["x", "ids"]).rename_columns({"x": "id"}),
    "retype": retype,
}
BY_ORDER = {
    "index": lambda _, d, k, n: d.map(lambda row, i: {"ids": [*row["ids"], i]}, with_indices=True),
    "filter by index": lambda _, d, k, n: d.filter(lambda _, i: i % (k + 2) != 0, with_indices=True),
    "pairs": lambda _, d, k, n: d.map(lambda b: {"ids": b["ids"][::-1]}, batched=True, batch_size=k + 2),
    "grow": lambda _, d, k, n: d.map(
        lambda b: {name: b[name] + b[name][:1] for name in b}, batched=True, batch_size=k + 2, drop_last_batch=k > 6
    ),
    "batch": lambda _, d, k, n: d.select_columns(["id"]).batch(k + 1).map(lambda r: {"id": r["id"][0], "ids": r["id"]}),
    "take": lambda _, d, k, n: d.take(4 * k + 1),
    "skip": lambda _, d, k, n: d.skip(k),
}
STATEFUL = {
    "counter": counter,
    "dedupe": dedupe,
    "dedupe in two steps": dedupe_in_two_steps,
    "previous": lambda _, d, k, n: d.map(Previous()),
    "carry": carry,
    "noting": noting,
}
JOINS = {
    "concatenate": lambda m, d, k, n: m.concatenate_datasets([d, other(m, k)][:: k % 2 or -1]),
    "concatenate wider": lambda m, d, k, n: m.concatenate_datasets([d, other(m, k, ("more", 1))][:: k % 2 or -1]),
    "repeat": lambda _, d, k, n: d.repeat(2),
}
OTHERS = {
    "mix": mix,
    "failing": failing,
    # With more shards at a time, `datasets` sleeps for five seconds after some streams.
    "shuffle": lambda m, d, k, n: d.shuffle(
        k, buffer_size=3 * k + 1, max_buffer_input_shards=10 if m is feedline.datasets else 1
    ),
}
VERBS = BY_ROW | BY_ORDER | STATEFUL | JOINS | OTHERS

# Ways to read. Each takes the program and the library, and gives something to compare.


def plain(value):
    return json.loads(json.dumps(value, sort_keys=True, default=lambda array: array.tolist()))


def drain(rows):
    found = []
    try:
        found.extend(map(plain, rows))
    except Broken:
        found.append("broken")
    return found


def loader_of(library):
    return feedline.DataLoader if library is feedline.datasets else torch.utils.data.DataLoader


class Fewer(collections.Counter):
    """Notes that count as equal to those on the right if they are among them."""

    def __eq__(self, other):
        return self <= other


def whole(program, library):
    notes = []
    rows = program.arranged(drain(program.build(library, notes)))
    if program.has({"take"}):
        return rows, Fewer(notes)
    return rows, program.arranged(notes)


def with_breaks(program, library):
    notes = []
    stream = program.build(library, notes)
    return [drain(itertools.islice(stream, stop)) for stop in (1, 2 * program.k, None)], notes


def nested(program, library):
    stream = program.build(library, [])
    second = stream if library is feedline.datasets else program.build(library, [])
    return drain(zip(stream, itertools.islice(second, program.k, None), strict=False))


def in_batches(program, library):
    return drain(program.build(library, []).iter(program.k + 1, drop_last_batch=program.k > 6))


def as_arrays(program, library):
    rows = program.build(library, []).with_format(("numpy", "torch")[program.k % 2])
    return [{name: (type(cell), cell.tolist()) for name, cell in row.items() if name == "ids"} for row in rows]


def epochs(program, library):
    stream, found = program.build(library, []), []
    for epoch in (0, 2, 1):
        stream.set_epoch(epoch)
        found.append(sorted(drain(stream), key=repr))
    return found


def features(program, library):
    notes = []
    stream = program.build(library, notes)
    return stream.features and stream.features.to_dict(), notes


def in_loader(program, library, workers=0):
    """Without workers, a function keeps its state for the next pass. With them, each pass starts from a copy."""
    ours = library is feedline.datasets
    streams = [program.build(library, [])] * 2 if ours or not workers else [program.build(library, []) for _ in "12"]
    loaders = {
        id(s): loader_of(library)(s, program.k + 1, collate_fn=list, num_workers=workers * ours) for s in streams
    }
    passes = [drain(loaders[id(stream)]) for stream in streams[: 1 if program.has({"mix"}) else 2]]
    return [sorted(itertools.chain(*batches), key=repr) if program.shuffles else batches for batches in passes]


def in_torchs_workers(program, library):
    stream = program.build(library, [])
    return sorted(drain(torch.utils.data.DataLoader(stream, None, collate_fn=dict, num_workers=2)), key=repr)


def on_ranks(program, library):
    split = importlib.import_module(f"{library.__name__}.distributed").split_dataset_by_node
    world, found = program.k % 3 + 2, []
    for rank in range(world):
        stream = split(program.build(library, []), rank, world)
        parts = (
            [split(stream, inner, 2) for inner in range(2)] if program.k > 6 and not program.has(STATEFUL) else [stream]
        )
        for part in parts:
            # The ranks have made different numbers of passes, and have never set an epoch.
            loader = loader_of(library)(part, 3, collate_fn=list)
            passes = 1 if program.has(STATEFUL) or library is not feedline.datasets else rank + 1
            found += itertools.chain(*[drain(loader) for _ in range(passes)][-1])
    return sorted(found, key=repr)


def resumed(program, library):
    if library is not feedline.datasets:
        return program.arranged(drain(program.build(library, [])))
    found, state = [], None
    for stop in (program.k, 1, 3 * program.k + 1, 17, None):
        stream = program.build(library, [])
        source = feedline.DataLoader(stream, None, collate_fn=dict) if program.k % 2 else stream
        if state is not None:
            source.load_state_dict(state)
        rows = drain(itertools.islice(source, stop))
        found, state = found + rows, json.loads(json.dumps(source.state_dict()))
        if len(rows) != stop or getattr(source, "epoch", 0):
            break
    return program.arranged(found)


@dataclass(frozen=True)
class Way:
    read: object
    weight: float
    keeps_order: bool = False  # Whether it cannot be compared after a shuffle.
    divides: bool = False  # Whether the two libraries may give its shards to a step in another order.
    without: frozenset = frozenset()


_FAILING = frozenset({"failing"})
_FILTERS = frozenset({"filter", "filter batches", "filter by index"})
_WITH_STATE = frozenset({*STATEFUL, "noting generator"})
WAYS = {
    "whole": Way(whole, 5),
    "with breaks": Way(with_breaks, 3, keeps_order=True),
    "nested": Way(nested, 1, keeps_order=True, without=_WITH_STATE),
    "in batches": Way(in_batches, 1, keeps_order=True),
    "as arrays": Way(as_arrays, 0.5, keeps_order=True, without=_FAILING | {"concatenate wider"}),
    "epochs": Way(epochs, 1, divides=True, without=_FAILING | _WITH_STATE | {"mix"}),
    "features": Way(features, 1, without=frozenset({*JOINS, "mix"})),
    "in the loader": Way(in_loader, 3),
    "in our workers": Way(functools.partial(in_loader, workers=2), 0.5),
    "in torch's workers": Way(in_torchs_workers, 0.3, divides=True, without=_FAILING | {"mix"}),
    "on ranks": Way(on_ranks, 3, divides=True, without=_FAILING | {"mix"}),
    "resumed": Way(resumed, 3, without=_FAILING | _WITH_STATE),
}


@dataclass
class Program:
    way: str
    source: str
    spans: list
    k: int
    verbs: list = field(default_factory=list)

    def has(self, names):
        return self.source in names or any(name in names for name, _ in self.verbs)

    @property
    def shuffles(self):
        return self.has({"shuffle"})

    def arranged(self, rows):
        return sorted(rows, key=repr) if self.shuffles else rows

    def build(self, library, notes):
        stream = SOURCES[self.source](library, self.spans, notes)
        for name, k in self.verbs:
            stream = VERBS[name](library, stream, k, notes)
        return stream

    def allows(self, name):
        way, minds_order = WAYS[self.way], {*BY_ORDER, *STATEFUL, "mix", "failing"}
        has_shards = len(self.spans) > 1 or self.has({"concatenate", "concatenate wider", "mix"})
        if name in way.without:
            return False
        if name == "take" and self.has(_WITH_STATE) and self.way != "whole":
            return False
        if name == "take" and self.has(_FAILING):  # The row that `datasets` reads beyond it may be the one that fails.
            return False
        if name == "repeat" and self.has(_WITH_STATE) and self.has({"take"}):
            return False
        if name == "failing" and self.has({"noting generator", "noting"}):
            return False
        if name == "edit in place" and self.has({"grow"}):
            return False
        if (name == "repeat" and self.has({"mix"})) or (name == "concatenate wider" and self.has(_FILTERS)):
            return False
        if name == "failing" and self.has(_WITH_STATE) and self.way != "whole":
            return False
        if name in ("concatenate", "mix") and self.has(_FILTERS) and self.has({"concatenate wider"}):
            return False
        if name == "shuffle":
            return not (way.keeps_order or self.has({"failing", "mix"}) or (has_shards and self.has(minds_order)))
        if name in minds_order and (self.shuffles or (way.divides and has_shards)):
            return False
        if name in ("concatenate", "concatenate wider", "mix"):
            # Rows that are all filtered out leave `datasets` no types to join.
            return not (
                self.has(_WITH_STATE | {"failing", "retype", "skip", "grow"}) or (way.divides and self.has(minds_order))
            )
        return True


def make(seed):
    rng = random.Random(seed)
    way = rng.choices(list(WAYS), [way.weight for way in WAYS.values()])[0]
    sources = [name for name in SOURCES if name not in WAYS[way].without]
    source = rng.choices(sources, [0.2 if name in ("parquet", "json") else 1 for name in sources])[0]
    most = 700 if rng.random() < 0.03 else 40
    edges = itertools.accumulate([rng.randint(4, most) for _ in range(rng.choice([1, 1, 2, 3, 4]))], initial=0)
    program = Program(way, source, list(itertools.pairwise(edges)), rng.randrange(10))
    for _ in range(rng.randint(0, 5)):
        name = rng.choice([*VERBS, "shuffle", "shuffle", "take"])
        if program.allows(name):
            program.verbs.append((name, rng.randrange(10)))
    return program


def check(seed):
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    program, results = make(seed), []
    for library in (datasets, feedline.datasets):
        np.random.seed(seed)
        torch.manual_seed(seed)
        try:
            with warnings.catch_warnings(action="ignore"):
                results.append(WAYS[program.way].read(program, library))
        except Exception as error:
            error.add_note(f"In {library.__name__}: {program}")
            raise
    theirs, ours = results
    if ours != theirs:
        alike = itertools.takewhile(bool, map(str.__eq__, repr(theirs), repr(ours)))
        start = max(len(list(alike)) - 100, 0)
        raise AssertionError(
            f"{program}\n  datasets: {repr(theirs)[start:]:.300}\n  feedline: {repr(ours)[start:]:.300}"
        )
