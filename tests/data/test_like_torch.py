"""The same program gives the same batches, and leaves torch's generator the same, under either import."""

import collections
import importlib
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from helpers import Made, assert_same, flat
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import feedline
import feedline.data as ours

stock = torch.utils.data
Point = collections.namedtuple("Point", "x y")


def leaf(data, kind, size):
    values = torch.arange(size * 6.0).reshape(size, 2, 3)
    return {
        "tensors": lambda: data.TensorDataset(values, torch.arange(size)),
        "strided": lambda: data.TensorDataset(
            values.transpose(1, 2)[:, :2].mT.repeat(1, 1, 2)[..., :3], torch.arange(size)
        ),
        "bfloat16": lambda: data.TensorDataset(values.bfloat16(), torch.arange(size).int()),
        "called": lambda: Made(size, lambda index: (values[index], torch.tensor(index))),
    }[kind]()


recipes = st.recursive(
    st.tuples(st.sampled_from(["tensors", "tensors", "strided", "bfloat16", "called"]), st.integers(1, 30)),
    lambda inner: st.one_of(
        st.tuples(
            st.just("subset"),
            inner,
            st.lists(st.integers(-50, 50), min_size=1),
            st.sampled_from([list, np.array, torch.tensor]),
        ),
        st.tuples(st.just("concat"), st.lists(inner, min_size=1, max_size=3)),
        st.tuples(st.just("split"), inner),
    ),
    max_leaves=5,
)


def build(data, recipe):
    kind, *args = recipe
    if kind == "subset":
        inner = build(data, args[0])
        return data.Subset(inner, args[2]([index % len(inner) - (index < 0) * len(inner) for index in args[1]]))
    if kind == "concat":
        return data.ConcatDataset([build(data, part) for part in args[0]])
    if kind == "split":
        return data.random_split(build(data, args[0]), [0.7, 0.3])[0]
    return leaf(data, kind, *args)


class Noisy(stock.Sampler):
    """Draws from torch's generator as it goes."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (int(torch.randint(self.size, ())) for _ in range(self.size))


def sampling(data, name, dataset, batch_size, drop_last, generator):
    size = len(dataset)
    if name in ("plain", "shuffle"):
        return {"batch_size": batch_size, "drop_last": drop_last, "shuffle": name == "shuffle"}
    sampler = {
        "random": lambda: data.RandomSampler(dataset, generator=generator),
        "more": lambda: data.RandomSampler(dataset, num_samples=2 * size + 1, generator=generator),
        "replacement": lambda: data.RandomSampler(dataset, True, 70, generator),
        "subset": lambda: data.SubsetRandomSampler(range(0, size, 2), generator),
        "weighted": lambda: data.WeightedRandomSampler(range(1, size + 1), size, size % 2 == 0, generator),
        "distributed": lambda: stock.DistributedSampler(dataset, 3, 1, seed=5),
        "list": lambda: [size - 1, 0, 0],
        "noisy": lambda: Noisy(size),
    }[name]()
    if batch_size == 3:
        return {"batch_sampler": data.BatchSampler(sampler, 3, drop_last)}
    return {"sampler": sampler, "batch_size": batch_size, "drop_last": drop_last}


programs = st.fixed_dictionaries(
    {
        "recipe": recipes,
        "stack": st.sampled_from([None, "tuple", "dict"]),
        "sampler": st.sampled_from(
            ["plain", "shuffle", "random", "more", "replacement", "subset", "weighted", "distributed", "list", "noisy"]
        ),
        "batch_size": st.sampled_from([None, 1, 2, 3, 8, 16]),
        "drop_last": st.booleans(),
        "generator": st.booleans(),
        "collate_fn": st.sampled_from([None, None, list]),
        "stop": st.none() | st.integers(1, 8),
    }
)


def run(data, loader_kind, program, **options):
    torch.manual_seed(7)
    dataset = build(data, program["recipe"])
    if program["stack"]:
        other = np.arange(len(dataset) * 2).reshape(-1, 2)
        dataset = (
            data.StackDataset(dataset, other) if program["stack"] == "tuple" else data.StackDataset(a=dataset, b=other)
        )
    generator = torch.Generator().manual_seed(3) if program["generator"] else None
    drop_last = program["drop_last"] and program["batch_size"] is not None
    options |= sampling(data, program["sampler"], dataset, program["batch_size"], drop_last, generator)
    loader = loader_kind(dataset, generator=generator, collate_fn=program["collate_fn"], **options)
    seen = [
        [(batch, torch.rand(1)) for batch in itertools.islice(loader, stop)] for stop in (program["stop"], None, None)
    ]
    return seen, torch.rand(1, generator=generator)


@pytest.mark.filterwarnings("ignore:Length of split")
@settings(max_examples=500)
@given(programs, st.sampled_from([ours, stock]), st.sampled_from([ours, ours, stock]))
def test_any_program_without_workers(program, classes, loader):
    assert_same(run(classes, loader.DataLoader, program), run(stock, stock.DataLoader, program))


@pytest.mark.filterwarnings("ignore:Length of split")
@settings(max_examples=40)
@given(programs, st.integers(1, 3), st.booleans(), st.integers(1, 3), st.sampled_from(["auto", "threads", "processes"]))
def test_any_program_with_workers(program, workers, persistent, prefetch, executor):
    assume("bfloat16" not in str(program["recipe"]))  # In a worker, torch casts mixed types to the first one.
    options = {"num_workers": workers, "persistent_workers": persistent, "prefetch_factor": prefetch}
    assert_same(
        run(ours, ours.DataLoader, program, executor=executor, **options),
        run(stock, stock.DataLoader, program, **options),
    )


def test_what_the_dataset_draws_leaves_the_callers_generators_alone():
    def draws():
        return [random.random(), random.gauss(0, 1), np.random.rand(), np.random.randn(), float(torch.randn(()))]

    def program(loader, make):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [draws() for _ in loader(Made(9, make), 2, True)]

    assert program(ours.DataLoader, lambda _: draws()) == program(stock.DataLoader, int)


values = st.recursive(
    st.sampled_from(
        [int, float, bool, str, np.float32, np.int8, torch.tensor, lambda i: str(i).encode(), lambda i: i or 0.5]
        + [lambda i, s=shape: np.full(s, i, np.float32) for shape in [(), (2, 0), (3,), (100, 100)]]
        + [lambda i: np.full((99, 99), i, np.float64).T, lambda i: np.full(9000, i, np.int32 if i % 2 else np.int64)]
        + [
            lambda i: torch.full((3, 60, 60), i),
            lambda i: torch.full((9000,), i, dtype=torch.bfloat16 if i else torch.float),
        ]
    ),
    lambda inner: st.builds(
        lambda kind, a, b: lambda i: kind(a(i), b(i)),
        st.sampled_from(
            [
                Point,
                lambda *v: v,
                lambda *v: list(v),
                lambda a, b: {"a": a, "b": b},
                lambda a, b: collections.OrderedDict(b=b, a=a),
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(values, st.sampled_from([None, 1, 4]), st.sampled_from([0, 0, 1]))
def test_any_sample_is_collated_as_torch_does(make, batch_size, workers):
    assert_same(
        list(ours.DataLoader(Made(7, make), batch_size, num_workers=workers)),
        list(stock.DataLoader(Made(7, make), batch_size)),
    )


@pytest.mark.parametrize("rows", [10, 1000])
def test_large_rows_and_gradients(rows):
    dataset = ours.TensorDataset(torch.randn(rows, 5000), torch.randn(rows, requires_grad=True))
    for workers in (0, 2):
        batches = list(ours.DataLoader(dataset, 100, num_workers=workers))
        assert_same(batches, list(stock.DataLoader(dataset, 100)))
        assert batches[0][1].requires_grad


def test_an_edit_in_place_shows_in_the_next_batch_without_workers():
    values, seen = torch.zeros(4), []
    for (batch,) in ours.DataLoader(ours.TensorDataset(values)):
        seen.append(batch.item())
        values += 1
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_indices_need_not_be_integers(workers):
    dataset, table = {"a": 1, "b": 2, (0, 1): 3}, ours.TensorDataset(torch.arange(6))
    assert flat(ours.DataLoader(dataset, 2, sampler=["b", (0, 1), "a"], num_workers=workers)) == [2, 3, 1]
    lists = ours.BatchSampler(ours.SequentialSampler(table), 4, False)
    assert_same(
        list(ours.DataLoader(table, None, sampler=lists, num_workers=workers)), list(stock.DataLoader(table, 4))
    )
    tensors = list(torch.arange(6).split(4))
    assert flat(ours.DataLoader(Made(6, torch.is_tensor), batch_sampler=tensors, num_workers=workers)) == [True] * 6
    assert flat(ours.DataLoader(table, batch_sampler=tensors, num_workers=workers)) == list(range(6))


def test_overriding_subclasses_are_called():
    class Doubled(ours.TensorDataset):
        def __getitem__(self, index):
            return (2 * super().__getitem__(index)[0],)

    class Backwards(ours.SequentialSampler):
        def __iter__(self):
            return reversed(range(len(self)))

    dataset = Doubled(torch.arange(10))
    for loader in (ours.DataLoader, stock.DataLoader):
        assert flat(loader(dataset, 10, sampler=Backwards(dataset))) == list(range(18, -1, -2))


def test_getitems_may_return_anything_to_the_collate_fn():
    class Columns(Made):
        def __getitems__(self, indices):
            return {"ids": indices}

    assert list(ours.DataLoader(Columns(3), 2, collate_fn=dict)) == [{"ids": [0, 1]}, {"ids": [2]}]


def test_an_index_out_of_range_raises():
    for dataset in (
        ours.TensorDataset(torch.zeros(3)),
        ours.TensorDataset(torch.zeros(3, 99_999)),
        ours.ConcatDataset([[1, 2, 3]]),
    ):
        with pytest.raises(IndexError):
            list(ours.DataLoader(dataset, 2, sampler=[0, 3]))


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"multiprocessing_context": "spawn"},
        {"multiprocessing_context": "spoon", "num_workers": 1},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
        {"transform": None},
    ],
    ids=str,
)
def test_bad_arguments_raise_as_in_torch(options):
    with pytest.raises((AssertionError, TypeError, ValueError)) as expected:
        iter(stock.DataLoader([1], **options))
    with pytest.raises(expected.type):
        iter(ours.DataLoader([1], **options))


@pytest.mark.parametrize(
    "options", [{"cache": "big"}, {"on_error": "ignore"}, {"executor": "threads"}, {"max_skipped": 5}], ids=str
)
def test_our_own_arguments_are_checked(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ours.DataLoader([1], **options)


def test_pin_memory_without_an_accelerator_warns():
    if torch.accelerator.is_available():
        assert next(iter(ours.DataLoader([1, 2], 2, pin_memory=True))).is_pinned()
        return
    with pytest.warns(UserWarning, match="pin"):
        assert flat(ours.DataLoader([1, 2], 2, pin_memory=True, in_order=False)) == [1, 2]


def test_a_used_loader_can_be_pickled():
    loader = ours.DataLoader(range(6), 2, num_workers=1, persistent_workers=True, executor="processes")
    assert flat(loader) == flat(pickle.loads(pickle.dumps(loader))) == list(range(6))
    assert len(loader) == len(iter(loader)) == 3


def test_every_public_name_of_torch_imports():
    assert feedline.DataLoader is ours.DataLoader
    assert all(hasattr(ours, name) for name in stock.__all__)
    for name in ("dataset", "sampler", "distributed", "dataloader"):
        theirs, mine = (importlib.import_module(f"{package}.data.{name}") for package in ("torch.utils", "feedline"))
        assert set(theirs.__all__) <= set(dir(mine))


@pytest.mark.parametrize(
    ("samples", "kind", "message"),
    [
        (
            [{"x": [torch.zeros(2)]}, {"x": [torch.zeros(3)]}],
            RuntimeError,
            r"sample\['x'\]\[0\] has shape \(2,\).*\(3,\)",
        ),
        ([(np.zeros(9000), 1), (np.zeros(1), 1)], RuntimeError, r"sample\[0\] has shape \(9000,\).*\(1,\)"),
        ([[1, 2], [1]], RuntimeError, "length 2.*length 1"),
        ([{"a": 1}, {"b": 1}], KeyError, "keys"),
        ([(1, None), (2, None)], TypeError, r"sample\[1\] has type NoneType"),
    ],
)
def test_a_batch_that_cannot_be_collated_names_the_field(samples, kind, message):
    with pytest.raises(kind, match=message):
        list(ours.DataLoader(samples, 2))


def test_a_subclass_may_keep_its_own_epoch():
    class Counting(ours.DataLoader):
        def __init__(self, dataset):
            self.epoch, self.skipped = 10, 0
            super().__init__(dataset)

        def __iter__(self):
            yield from super().__iter__()
            self.epoch += 1

    loader = Counting(range(3))
    assert [flat(loader), flat(loader)] == [[0, 1, 2]] * 2
    assert (loader.epoch, loader.skipped, loader.state_dict()["epoch"]) == (12, 0, 2)


class Negated(stock.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return -self.inner[index][0]


def test_a_wrapper_that_forwards_attributes_is_not_bypassed():
    dataset = Negated(ours.TensorDataset(torch.arange(20)))
    for wrapped in (dataset, ours.Subset(dataset, range(20))):
        assert flat(ours.DataLoader(wrapped, 10)) == list(range(0, -20, -1))


class Precollated(Made):
    def __getitems__(self, indices):
        return ours.default_collate([self[index] for index in indices])


@pytest.mark.parametrize("loader", [ours.DataLoader, stock.DataLoader])
@pytest.mark.parametrize("batch_size", [2, 16])
def test_the_parts_of_a_concatenation_may_collate_for_themselves(loader, batch_size):
    part = Precollated(12, lambda index: (index, -index))
    parts = [part, stock.Subset(part, [3, 1, 2, 0]), part]
    expected = list(stock.DataLoader(stock.ConcatDataset(parts), batch_size))
    assert_same(list(loader(ours.ConcatDataset(parts), batch_size)), expected)


@pytest.mark.parametrize("make", [ours.TensorDataset, lambda values: ours.ConcatDataset([ours.TensorDataset(values)])])
def test_torchs_loader_does_not_bypass_such_a_wrapper_either(make):
    assert flat(stock.DataLoader(Negated(make(torch.arange(20))), 10)) == list(range(0, -20, -1))
