"""Random graphs of pipes, built once from torch's classes and once from ours.

torch's graph is read by the plainest means that its results are right under, and ours directly, in torch's loaders
and in our own. The deliberate differences are rows of docs/migrating.md:

- A shuffle has another order, so it comes last, and only the items are compared.
- Each item comes once for any number of workers, so with workers the peer is one fresh pass without any.
- Our loader seeds the functions of a pipe, so those that draw are compared only outside it.
- Two iterators of one pipe are each a whole pass, where torch raises. A user's own class, read directly, raises too.
"""

import collections
import itertools
import json
import logging
import random
import types
import warnings

import numpy as np
import torch
import torch.utils.data.datapipes as theirs
from torchdata.stateful_dataloader import StatefulDataLoader

import feedline.datapipes as ours
from feedline.data import DataLoader


def own_pipes(base):
    """The same user's classes, on either base."""

    class RunningSum(base):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            total = 0
            for item in self.source:
                yield (total := total + item)

    class Pairs(base):
        """It keeps its running state on itself, and torch resets that before each pass."""

        def __init__(self, source):
            self.source, self.held = source, []

        def reset(self):
            self.held = []

        def __iter__(self):
            for item in self.source:
                self.held.append(item)
                if len(self.held) == 2:
                    yield sum(self.held)
                    self.held = []

    class Unique(base):
        def __init__(self, source):
            self.source, self.seen = source, set()

        def __iter__(self):
            for item in self.source:
                if item % 11 not in self.seen:
                    self.seen.add(item % 11)
                    yield item

    class OwnIterator(base):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            self.items = iter(self.source)
            return self

        def __next__(self):
            return next(self.items) + 1

    class Refilling(base):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            row = types.SimpleNamespace()
            for row.value in self.source:
                yield row

    return types.SimpleNamespace(
        **{kind.__name__: kind for kind in (RunningSum, Pairs, Unique, OwnIterator, Refilling)}
    )


THEIRS = types.SimpleNamespace(iter=theirs.iter, map=theirs.map, own=own_pipes(torch.utils.data.IterDataPipe))
OURS = types.SimpleNamespace(iter=ours.iter, map=ours.map, own=own_pipes(ours.IterDataPipe))


class Restarting:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == self.count:
            raise StopIteration
        self.place += 1
        return self.place


class OnlyNext:
    def __init__(self, count):
        self.items = iter(range(count))

    def __next__(self):
        return next(self.items)


class GivesOnlyNext(collections.namedtuple("Count", "count")):
    def __iter__(self):
        return OnlyNext(self.count)

    def __deepcopy__(self, memo):
        return self

    def __getnewargs__(self):
        return (self.count,)


class Windows:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        window = np.zeros(2, int)
        for number in range(self.count):
            window[:] = number, number + 1
            yield window


def map_pipe(m, n):
    left, right = m.map.SequenceWrapper(range(n)), m.map.SequenceWrapper(list(range(50, 50 + n // 2)))
    joined = left.map(abs).concat(right).zip(right.concat(left)).map(sum).batch(2).map(sum)
    return m.iter.IterableWrapper(range(len(joined))).map(joined.__getitem__)


SOURCES = {
    "range": lambda m, n: m.iter.IterableWrapper(range(n)),
    "list": lambda m, n: m.iter.IterableWrapper([k * 7 % 23 for k in range(n)]),
    "uncopied list": lambda m, n: m.iter.IterableWrapper(list(range(n)), deepcopy=False),
    "rows": lambda m, n: m.iter.IterableWrapper([{"a": k} for k in range(n)]).map(lambda row: row.pop("a")),
    "tensor": lambda m, n: m.iter.IterableWrapper(torch.arange(n)).map(int),
    "dict": lambda m, n: m.iter.IterableWrapper(dict.fromkeys(range(n))),
    "own iterator": lambda m, n: m.iter.IterableWrapper(Restarting(n)),
    "only __next__": lambda m, n: m.iter.IterableWrapper(GivesOnlyNext(n)),
    "refilled array": lambda m, n: m.iter.IterableWrapper(Windows(n)).map(lambda window: int(window.sum())),
    "map pipe": map_pipe,
}


def forked(m, p, k):
    left, right = p.fork(2, buffer_size=-1 if k % 2 else 9999)
    return [left.map(lambda n: -n).zip(right).map(sum_of_unequal), left.mux(right), right.concat(left)][k % 3]


def sum_of_unequal(pair):
    return pair[0] + 3 * pair[1]


def demuxed(m, p, k, classify=lambda n: None if n % 7 == 3 else n % 2):
    first, second = p.demux(2, classify, drop_none=True, buffer_size=9999)
    return second.concat(first) if k % 2 else first.zip(second).map(sum_of_unequal)


def refilled_by_function(m, p, k):
    buffer = np.zeros(2, int)
    return p.map(lambda n: np.add(n % 1000, [0, k], out=buffer)).batch(1).unbatch().map(lambda pair: int(pair.sum()))


def by_fields(m, p, k):
    rows = p.map(lambda n: {"a": n, "b": k}).map(lambda a, b: a - b, ["a", "b"], "c")
    return rows.filter(lambda c: c % 5 != 0, "c").map(lambda row: row["c"])


def looking_up(m, p, k):
    table = list(range(k, k + 13))
    return p.map(lambda n: table[n % 13] + n)


PURE = {
    "map": lambda m, p, k: p.map(lambda n: n + k),
    "filter": lambda m, p, k: p.filter(lambda n: n % (k + 2) != 1),
    "batch": lambda m, p, k: p.batch(k + 1, drop_last=k % 2 == 1).map(sum),
    "unbatch": lambda m, p, k: p.batch(k + 1).batch(2).unbatch(-1 if k % 2 else 2),
    "collate": lambda m, p, k: p.map(lambda n: n % 9999).batch(k + 1).collate().map(lambda batch: int(batch.sum())),
    "concat": lambda m, p, k: p.concat(m.iter.IterableWrapper(range(k))),
    "twice": lambda m, p, k: p.concat(p),
    "zip": lambda m, p, k: p.zip(m.iter.IterableWrapper(range(9 * k))).map(sum),
    "zip second": lambda m, p, k: m.iter.IterableWrapper(range(9 * k)).zip(p).map(sum),
    "mux": lambda m, p, k: p.mux(m.iter.IterableWrapper(range(7 * k))),
    "fork": forked,
    "demux": demuxed,
    "groupby": lambda m, p, k: p.groupby(
        lambda n: n % 5, buffer_size=k + 3, group_size=3 if k % 2 else None, drop_remaining=True
    ).map(sum),
    "fields": by_fields,
    "look up": looking_up,
    "refilled by a function": refilled_by_function,
    "own running sum": lambda m, p, k: m.own.RunningSum(p),
    "own pairs": lambda m, p, k: m.own.Pairs(p),
    "own iterator": lambda m, p, k: m.own.OwnIterator(p),
    "own refilling": lambda m, p, k: m.own.Refilling(p).map(lambda row: row.value),
    "wrapped": lambda m, p, k: m.iter.IterableWrapper(p, deepcopy=False),
}


def deduped(m, p, k):
    seen = {-1} if k % 2 else set()
    return p.filter(lambda n: n % 17 not in seen and not seen.add(n % 17))


def counted(m, p, k):
    count = itertools.count(k)
    return p.map(lambda n: 100 * next(count) + n % 100)


class Differences:
    def __init__(self):
        self.last = 0

    def __call__(self, n):
        step, self.last = n - self.last, n
        return step


def shared_variable(m, p, k):
    latest = 0

    def write(n):
        nonlocal latest
        latest = n
        return n

    return p.map(write).zip(m.iter.IterableWrapper(range(999))).map(lambda pair: pair[1] + latest)


def round_robin(m, p, k):
    turns = itertools.cycle([0, 0, 1])
    return demuxed(m, p, k, lambda _: next(turns))


def grouped_by_count(m, p, k):
    count = itertools.count()
    return p.groupby(lambda _: next(count) // 3, group_size=3).map(sum)


def own_generator(m, p, k):
    rng = random.Random(k)
    return p.map(lambda n: n + rng.randrange(50))


def numbered(m, p, k):
    numbers = collections.defaultdict(itertools.count().__next__)
    return p.map(lambda n: numbers[n % 19])


STATEFUL = {
    "dedupe": deduped,
    "counter": counted,
    "object": lambda m, p, k: p.map(Differences()),
    "shared variable": shared_variable,
    "round robin": round_robin,
    "groupby a count": grouped_by_count,
    "own generator": own_generator,
    "numbering": numbered,
    "own unique": lambda m, p, k: m.own.Unique(p),
}
DRAWING = {
    "noise": lambda m, p, k: p.map(lambda n: n + random.randrange(9) + int(torch.randint(9, ()))),
    "random filter": lambda m, p, k: p.filter(lambda _: bool(np.random.rand() < 0.8)),
}
FAILING = {"failing": lambda m, p, k: p.map(lambda n: n + 0 // (n % 29 - k - 9))}
STEPS = PURE | STATEFUL | DRAWING | FAILING


class Program:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.workers = rng.choice([1, 2, 2, 3]) if rng.random() < 0.07 else 0
        self.host = rng.choice(["direct", "torch", "ours", "ours", "resumed", "stateful"][bool(self.workers) :])
        in_torch = self.host in ("direct", "torch") and not self.workers
        names = [*PURE, *STATEFUL, *STATEFUL, *([*DRAWING, *FAILING] if in_torch else [])]
        self.source, self.length = rng.choice(list(SOURCES)), rng.choice([0, 1, 5, 17, 40, 40, 90, 300])
        self.steps = [(rng.choice(names), rng.randrange(10)) for _ in range(rng.randrange(5))]
        self.filters = rng.random() < 0.4
        self.shuffles = rng.random() < 0.2 and not any(name in DRAWING | FAILING for name, _ in self.steps)
        self.batch_size = None if self.host == "direct" else rng.choice([None, 1, 3, 8])
        breaks = not self.shuffles
        self.passes = [rng.randrange(12) if breaks and rng.random() < 0.4 else None for _ in range(rng.randint(1, 3))]

    def __str__(self):
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if name != "rng")

    def pipe(self, m):
        pipe = SOURCES[self.source](m, self.length)
        for name, k in self.steps:
            pipe = STEPS[name](m, pipe, k)
        pipe = pipe.sharding_filter() if self.filters else pipe
        return pipe.shuffle(buffer_size=7) if self.shuffles else pipe

    def loader(self, kind, m, workers):
        return kind(self.pipe(m), self.batch_size, num_workers=workers, collate_fn=as_it_is)

    def peer(self):
        """torch's loader would only batch the items, and it looks through the graph at great cost."""
        return Batches(self.pipe(THEIRS), self.batch_size)

    def comparable(self, batches):
        """Each of torch's workers batches its own share."""
        if not (self.shuffles or (self.workers > 1 and self.host in ("torch", "stateful"))):
            return batches
        return sorted(batches if self.batch_size is None else itertools.chain.from_iterable(batches))


def as_it_is(batch):
    return batch


class Batches:
    def __init__(self, pipe, size):
        self.pipe, self.size = pipe, size

    def __iter__(self):
        items = iter(self.pipe)
        return items if self.size is None else iter(lambda: list(itertools.islice(items, self.size)), [])


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def one_pass(iterable, limit=None):
    """What a pass gives, and then the type of any error."""
    got = []
    try:
        got.extend(itertools.islice(iterable, limit))
    except ZeroDivisionError as error:
        got.append(type(error))
    return got


def assert_equal(program, what, got, expected):
    if got != expected:
        raise AssertionError(f"{what} of {program}\n  ours:  {got!r:.500}\n  torch: {expected!r:.500}")


def check_passes(program):
    kinds = {"torch": torch.utils.data.DataLoader, "ours": DataLoader}
    mine = (
        program.pipe(OURS) if program.host == "direct" else program.loader(kinds[program.host], OURS, program.workers)
    )
    peer = program.peer()
    for number, limit in enumerate(program.passes):
        if program.workers:  # Workers start afresh in each pass.
            peer, limit = program.peer(), limit if program.host == "ours" else None
        seed_all(number)
        if program.host == "torch":  # Its loader takes two draws for each pass.
            torch.empty(2, dtype=torch.int64).random_()
        expected = one_pass(peer, limit)
        seed_all(number)
        assert_equal(program, f"Pass {number}", program.comparable(one_pass(mine, limit)), program.comparable(expected))


def check_nested(program):
    """torch refuses two iterators of one pipe. Each of ours is a whole pass."""
    expected = program.comparable(one_pass(program.peer()))
    mine = program.pipe(OURS) if program.host == "direct" else program.loader(DataLoader, OURS, 0)
    outer = iter(mine)
    head = one_pass(outer, 2)
    assert_equal(program, "The inner pass", program.comparable(one_pass(mine)), expected)
    assert_equal(program, "The outer pass", program.comparable(head + one_pass(outer)), expected)


def check_resume(program):
    """Stops twice, and goes on each time in a new loader under other seeds."""
    kind = DataLoader if program.host == "resumed" else StatefulDataLoader
    expected = one_pass(program.peer())
    got, state = [], None
    most = len(expected) - 1 - (program.workers if kind is StatefulDataLoader else 0)
    first = program.rng.randint(0, max(most, 0))
    for number, limit in enumerate([first, program.rng.randint(0, max(most - first, 0)), None]):
        seed_all(number)
        workers = program.rng.choice([0, program.workers]) if kind is DataLoader else program.workers
        loader = program.loader(kind, OURS, workers)
        if state is not None:
            loader.load_state_dict(state)
        batches = iter(loader)
        got += one_pass(batches, limit)
        state = loader.state_dict()
        state = json.loads(json.dumps(state)) if kind is DataLoader else state
    assert_equal(program, "The resumed pass", program.comparable(got), program.comparable(expected))


def check_length(program):
    def length(pipe):
        try:
            return len(pipe)
        except TypeError:
            return None

    assert_equal(program, "The length", length(program.pipe(OURS)), length(program.pipe(THEIRS)))


def check(seed):
    program = Program(seed)
    names = {name for name, _ in program.steps}
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            check_length(program)
            if program.host in ("resumed", "stateful"):
                check_resume(program)
            else:
                check_passes(program)
            restarts = program.source == "own iterator" or names & {"own pairs", "own iterator"}
            raises = program.host == "direct" and [name for name, _ in program.steps[-1:]] == ["own running sum"]
            if program.host in ("direct", "ours") and names <= PURE.keys() and not restarts and not raises:
                check_nested(program)
    except Exception as error:
        error.add_note(f"Seed {seed}: {program}")
        raise
    finally:
        logging.disable(logging.NOTSET)
