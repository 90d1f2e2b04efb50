"""Each pipe gives what torch's does. For those that only torchdata had, the results are stated."""

import inspect
import itertools
import operator
import random
import threading

import numpy as np
import pytest
import torch
import torch.utils.data.datapipes as theirs
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st

import feedline.datapipes as ours
from feedline.datapipes import DataChunk, IterDataPipe, MapDataPipe, functional_datapipe
from feedline.datapipes.iter import IterableWrapper, SampleMultiplexer, selecting
from feedline.datapipes.map import SequenceWrapper

pytestmark = pytest.mark.filterwarnings("ignore:.*(Lambda|Local) function")


def forked(pipe):
    left, right = pipe.fork(2, buffer_size=3)
    return left.map(operator.neg).zip(right).map(lambda pair: pair[0] + 3 * pair[1])


def demuxed(pipe, k):
    first, second = pipe.demux(2, lambda n: None if n % 7 == k else n % 2, drop_none=True, buffer_size=9999)
    return second.concat(first)


STEPS = {
    "map": lambda m, p, k: p.map(lambda n: n + k),
    "filter": lambda m, p, k: p.filter(lambda n: n % (k + 2) != 1),
    "batch": lambda m, p, k: p.batch(k + 1, drop_last=k % 2 == 1).map(sum),
    "unbatch": lambda m, p, k: p.batch(k + 1).batch(2).unbatch(-1 if k % 2 else 2),
    "collate": lambda m, p, k: p.batch(k + 1).collate().map(lambda batch: int(batch.sum())),
    "concat": lambda m, p, k: p.concat(m.iter.IterableWrapper(range(k))),
    "zip": lambda m, p, k: p.zip(m.iter.IterableWrapper(range(40 * k))).map(sum),
    "mux": lambda m, p, k: p.mux(m.iter.IterableWrapper(range(30 * k))),
    "fork": lambda m, p, k: forked(p),
    "demux": lambda m, p, k: demuxed(p, k),
    "groupby": lambda m, p, k: p.groupby(
        lambda n: n % 5, buffer_size=k + 3, group_size=3 if k % 2 else None, drop_remaining=True
    ).map(sum),
    "sharding_filter": lambda m, p, k: p.sharding_filter(),
}


@given(st.integers(0, 700), st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9)), max_size=4))
def test_any_chain_agrees_with_torch(length, chain):
    def run(module):
        pipe = module.iter.IterableWrapper(range(length))
        for name, k in chain:
            pipe = STEPS[name](module, pipe, k)
        try:
            size = len(pipe)
        except TypeError:
            size = None
        return [item for item in pipe], size  # noqa: C416

    assert run(ours) == run(theirs)


@pytest.mark.parametrize(
    ("item", "columns"),
    [((1, 2, 3), c) for c in [(1,), ([2, 0],), (0, 2), ([0, 1], -1), (0, [1])]]
    + [({"a": 1, "b": 2}, c) for c in [("a",), (["a", "b"],), ("a", "c")]]
    + [([1, 2], (0, -1))],
)
def test_map_by_field_agrees_with_torch(item, columns):
    def run(module):
        return list(module.iter.IterableWrapper([item]).map(lambda *values: str(values), *columns))

    assert_same(run(ours), run(theirs))


def test_map_takes_more_arguments():
    def scale(value, factor, offset=0):
        return value * factor + offset

    for source in (IterableWrapper([1, 2]), SequenceWrapper([1, 2])):
        assert list(source.map(scale, fn_args=(3,), fn_kwargs={"offset": 1})) == [4, 7]
        assert list(source.map(scale, factor=2)) == [2, 4]


def test_map_pipes_agree_with_torch():
    def run(module):
        numbers, letters = module.map.SequenceWrapper(range(7)), module.map.SequenceWrapper("abcde")
        pipes = [numbers.map(operator.neg), numbers.batch(3), numbers.batch(3, True), numbers.concat(letters)]
        return [[pipe[n] for n in range(len(pipe))] for pipe in [*pipes, numbers.zip(letters)]]

    assert run(ours) == run(theirs)


def test_converting_between_the_kinds():
    by_key = IterableWrapper("abc").to_map_datapipe(lambda letter: (letter, ord(letter)))
    assert (by_key["b"], len(by_key), sorted(by_key.map(chr).shuffle())) == (98, 3, ["a", "b", "c"])
    assert list(SequenceWrapper("abc").to_iter_datapipe([2, 0])) == ["c", "a"]
    for items, error in (([1], TypeError), ([(1, 2), (1, 3)], ValueError), ([("a", 1)], IndexError)):
        with pytest.raises(error, match="to_map_datapipe"):
            IterableWrapper(items).to_map_datapipe()[0]


def numbers(count=6):
    return IterableWrapper(range(count))


@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (numbers(3).flatmap(lambda n: [n] * n), [1, 2, 2]),
        (numbers(3).flatmap(lambda n: (yield from range(n))), [0, 0, 1]),
        (IterableWrapper([(1, "ab")]).flatmap(input_col=1), ["a", "b"]),
        (numbers(5).map_batches(lambda batch: [sum(batch)], 2), [1, 5, 4]),
        (numbers(2).enumerate(5).map_batches(list, 9, input_col=[1, 0]), [[0, 5], [1, 6]]),
        (numbers().header(2).cycle(2), [0, 1, 0, 1]),
        (numbers(2).cycle().header(3), [0, 1, 0]),
        (numbers(0).cycle(), []),
        (numbers(3).prefetch(2).in_memory_cache().fullsync().set_length(3), [0, 1, 2]),
        (numbers(3).zip_with_iter([2, 9, 0, 1], int), [(0, 0), (1, 1), (2, 2)]),
        (numbers(2).zip_with_iter("10", int, keep_key=True, merge_fn=operator.mul), [(0, ""), (1, "1")]),
        (numbers().bucketbatch(2, batch_num=2, sort_key=lambda xs: xs[::-1]), [[3, 2], [1, 0], [5, 4]]),
        (IterableWrapper(["111", "1", "11", "1", "111111"]).max_token_bucketize(4), [["1", "1", "11"], ["111"]]),
        (IterableWrapper(["11", "1", "1"]).max_token_bucketize(4, include_padding=True), [["1", "1"], ["11"]]),
    ],
)
def test_the_pipes_that_torch_lacks(pipe, expected):
    assert list(pipe) == list(pipe) == expected


def test_a_generator_without_end_can_be_flattened():
    assert list(numbers().flatmap(itertools.count).header(300_000))[-1] == 299_999


def test_sample_multiplexer_follows_its_weights_and_gives_everything():
    mixed = list(SampleMultiplexer({numbers(3000): 3, numbers(3000).map(lambda n: -1 - n): 1}, seed=0))
    assert sorted(mixed) == list(range(-3000, 3000))
    assert 0.7 < np.mean(np.array(mixed[:2000]) >= 0) < 0.8


def test_random_split_has_torchdatas_parts():
    train, valid = numbers(10).random_split({"train": 0.5, "valid": 0.5}, seed=0)
    assert (list(train), list(valid), len(train)) == ([2, 3, 5, 7, 8], [0, 1, 4, 6, 9], 5)
    assert list(numbers(10).random_split({"train": 5, "valid": 5}, 0, target="valid")) == list(valid)
    with pytest.raises(ValueError, match="more items than"):
        list(numbers(10).random_split({"all": 1}, 0, total_length=5, target="all"))


def test_each_functional_form_has_the_arguments_of_its_class():
    for base, source in ((IterDataPipe, numbers()), (MapDataPipe, SequenceWrapper([1]))):
        for name, method in vars(base).items():
            if name.startswith("_") or not inspect.isfunction(method) or hasattr(method, "home"):
                continue
            kind = next(n for n in reversed(method.__code__.co_names) if n[0].isupper())
            kind = getattr(ours.iter if base is IterDataPipe and "ToMap" not in kind else ours.map, kind)
            maker = kind.__new__ if "__new__" in vars(kind) else kind.__init__
            form, constructor = (list(inspect.signature(f).parameters.values()) for f in (getattr(source, name), maker))
            arguments = [(p.name, p.default) for p in constructor[1:] if p.name != "as_tuple" or name == "parse_csv"]
            assert [(p.name, p.default) for p in form] == arguments[0 if arguments[0][0] == "datapipes" else 1 :], name
            assert method.__doc__


@functional_datapipe("running_sum")
class RunningSum(IterDataPipe[int]):
    def __init__(self, source, start=0):
        self.source, self.start = source, start

    def __iter__(self):
        total = self.start
        for item in self.source:
            yield (total := total + item)


def test_a_users_pipe_gets_a_functional_form():
    assert list(numbers(4).running_sum(start=1).batch(3)) == [DataChunk([1, 2, 4]), DataChunk([7])]
    for name in ("running_sum", "map"):
        with pytest.raises(ValueError, match="is taken"):
            functional_datapipe(name)(type("Other", (IterDataPipe,), {}))


def test_a_subclass_can_build_on_a_built_in_pipe():
    class Twice(ours.iter.Mapper):
        def __iter__(self):
            return (item for item in super().__iter__() for _ in range(2))

    assert list(Twice(numbers(2), str)) == list(Twice(numbers(2), str).header()) == ["0", "0", "1", "1"]


def test_steps_that_change_items_leave_the_original_alone():
    for source in ([{"n": 0}], np.zeros((1, 1)), torch.zeros(1, 1)):
        key = "n" if type(source) is list else 0
        list(IterableWrapper(source).map(lambda item, key=key: operator.setitem(item, key, 1)))
        assert source[0][key] == 0


def test_an_iterator_may_reuse_its_item():
    def reusing():
        row = {}
        for row["n"] in range(50):
            yield "name", row

    for pipe in (IterableWrapper(reusing()), numbers(1).flatmap(lambda _: reusing())):
        assert list(pipe.map(lambda pair: pair[1]["n"]).batch(7).unbatch()) == list(range(50))


def test_a_change_in_place_reaches_no_other_epoch_or_branch():
    def bump(row):
        row["x"] += 1
        return int(row["x"])

    rows = numbers(3).map(lambda n: {"x": torch.tensor(n)})
    left, right = rows.fork(2)
    assert list(left.map(bump).zip(right.map(bump))) == [(1, 1), (2, 2), (3, 3)]
    for held in (rows.in_memory_cache(), rows.enumerate().to_map_datapipe(), SequenceWrapper(list(rows))):
        assert [list(held.map(bump)) for _ in range(3)] == [[1, 2, 3]] * 3


def test_many_splits_side_by_side_draw_their_lots_once_each():
    parts = [numbers(3000).random_split({"a": 1, "b": 1}, seed, target="a") for seed in range(5)]
    selecting._lots.cache_clear()
    assert (len(list(parts[0].zip(*parts[1:]))), selecting._lots.cache_info().misses) == (1500, 5)


def test_a_wrapped_list_copies_each_row_of_a_tensor_alone_and_keeps_what_cannot_be_copied():
    lock = threading.Lock()
    row, kept = next(iter(IterableWrapper([(row, lock) for row in torch.zeros(100, 4)])))
    assert (row.untyped_storage().nbytes(), kept) == (16, lock)


@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration])
def test_an_error_names_its_item_and_follows_the_items_before_it(error):
    def fragile(n):
        if n == 500:
            raise error
        return n

    seen = []
    with pytest.raises((ZeroDivisionError, RuntimeError), match=r"item 500 of the pipe's map\(fragile\)"):
        seen.extend(numbers(999).map(fragile).header(None).sharding_filter().enumerate().map(lambda pair: pair[1]))
    assert seen == list(range(500))


def test_a_buffer_that_overflows_raises():
    for branches in (numbers(100).fork(2, buffer_size=10), numbers(100).demux(2, lambda n: n % 2, buffer_size=10)):
        assert len(list(branches[0].header(9))) == 9
        with pytest.raises(BufferError, match="more than 10 items"):
            list(branches[0])
    left, right = numbers(5000).fork(2, buffer_size=10)
    assert all(a == b for a, b in zip(left.map(int), right, strict=True))


def test_a_fork_reads_its_input_once():
    left, right = IterableWrapper(n for n in range(50)).map(lambda n: (n, random.random())).shuffle().fork(2)
    assert len(first := list(left)) == 50
    assert list(right) == first


def test_set_seed_fixes_one_pass():
    shuffled = numbers(50).shuffle()
    pipe, orders = shuffled.batch(5), []
    for seed in (1, 1, 2):
        shuffled.set_seed(seed)
        orders.append(list(pipe))
    assert orders[0] == orders[1] != orders[2] != list(pipe)
    assert list(shuffled.set_shuffle(False)) == list(range(50))


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers().batch(0),
        lambda: numbers().map(3),
        lambda: numbers().shuffle(buffer_size=0),
        lambda: numbers().groupby(int, buffer_size=2, group_size=3),
        lambda: numbers().fork(2, copy="yes"),
        lambda: numbers().open_files("w"),
        lambda: numbers().filter(bool).random_split({"a": 1}, 0),
        lambda: list(numbers().demux(2, int)[0]),
        lambda: list(numbers().parse_csv()),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises((TypeError, ValueError), match=r"must|needs|takes"):
        make()
