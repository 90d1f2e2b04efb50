import numpy as np
import pytest
import torch
from helpers import assert_same, flat
from hypothesis import given
from hypothesis import strategies as st

from feedline import data
from feedline.datasets import Dataset

stock = torch.utils.data


@given(st.integers(1, 40), st.integers(1, 7), st.booleans(), st.booleans(), st.integers(0, 3))
def test_the_distributed_sampler_is_torchs(size, world, shuffle, drop_last, epoch):
    for rank in range(world):
        ours, theirs = (
            kind.DistributedSampler(range(size), world, rank, shuffle, 9, drop_last) for kind in (data, stock)
        )
        ours.set_epoch(epoch), theirs.set_epoch(epoch)
        assert (list(ours), list(ours), len(ours)) == (list(theirs), list(theirs), len(theirs))
        assert flat(data.DataLoader(range(size), 3, sampler=ours)) == list(theirs)


def test_evaluation_without_padding_counts_each_sample_once():
    values = list(range(1, 8))
    loaders = [
        data.DataLoader(values, sampler=data.DistributedSampler(values, 3, rank, pad=False)) for rank in range(3)
    ]
    seen = [value for loader in loaders for value in flat(loader)]
    assert (len(seen), np.mean(seen), list(map(len, loaders))) == (7, 4, [3, 2, 2])


def test_our_sampler_reshuffles_its_share_after_the_last_batch_unless_it_is_told():
    def order(epoch):
        sampler = stock.DistributedSampler(range(40), 2, 0)
        sampler.set_epoch(epoch)
        return list(sampler)

    sampler = data.DistributedSampler(range(40), 2, 0)
    loader = data.DataLoader(range(40), 4, sampler=sampler)
    next(iter(loader))  # A look on one rank must not take it out of step with the others.
    first, second = flat(loader), flat(loader)
    assert (first, sorted(second)) == (order(0), sorted(first))
    assert second != first
    sampler.set_epoch(0)
    assert flat(loader) == first
    sampler.set_epoch(7)
    assert flat(loader) == order(7)
    loader.set_epoch(3)
    assert (flat(loader), loader.epoch) == (order(3), 4)


@pytest.mark.parametrize("replacement", [True, False])
def test_more_than_2_to_the_24_weights(replacement):
    weights = torch.zeros(2**24 + 2)
    weights[:2000], weights[-2000:] = 1, 3
    drawn = np.array(list(data.WeightedRandomSampler(weights, 400, replacement)))
    assert weights[drawn].all()
    assert 0.66 < np.mean(drawn > 2000) < 0.82
    assert replacement or len(set(drawn)) == 400


def test_ranks_share_one_weighted_draw():
    def draw(world, **options):
        samplers = [
            data.DistributedWeightedSampler([0, 1, 3] * 400, num_replicas=world, rank=rank, **options)
            for rank in range(world)
        ]
        return np.array([list(sampler) for sampler in samplers]).T.ravel()

    assert draw(4).tolist() == draw(1).tolist() != draw(1, seed=1).tolist()
    assert 0.7 < np.mean(draw(4) % 3 == 2) < 0.8
    assert sorted(draw(4, num_samples=800, replacement=False)) == [index for index in range(1200) if index % 3]


@pytest.mark.parametrize("size", [2**power + offset for power in (1, 8, 16) for offset in (-1, 0, 1)])
def test_every_order_is_a_permutation(size):
    lengths = np.random.randint(0, 9, size)
    samplers = [
        data.RandomSampler(lengths),
        data.LengthGroupedSampler(lengths, 8),
        data.DistributedLengthGroupedSampler(lengths, 8, 1, 0),
    ]
    for order in (*samplers, flat(data.DataLoader(np.arange(size), 999, True, seed=size))):
        assert sorted(order) == list(range(size))


def test_grouping_by_length_saves_padding_and_stays_random():
    lengths = np.random.randint(1, 500, 3205)
    sampler = data.LengthGroupedSampler(lengths, 16)
    batches = list(data.DataLoader(lengths, 16, sampler=sampler))
    assert sum(int(batch.max()) * len(batch) for batch in batches) < 1.03 * lengths.sum()
    assert abs(np.corrcoef([int(batch.max()) for batch in batches], range(len(batches)))[0, 1]) < 0.25
    assert list(sampler) != list(sampler)
    ranks = [lengths[list(data.DistributedLengthGroupedSampler(lengths, 8, 2, rank))][:1600] for rank in range(2)]
    assert np.abs(ranks[0].reshape(-1, 8).max(1) - ranks[1].reshape(-1, 8).max(1)).max() < 10


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=6),
    st.sampled_from(["left", "right"]),
    st.sampled_from([torch.Tensor.numpy, torch.clone]),
)
def test_padding_is_torchs_and_returns_the_lengths(lengths, side, convert):
    sequences = [torch.randn(length, 2) for length in lengths]
    padded, label = data.PadCollate(-1, side=side)([(convert(sequence), 1) for sequence in sequences])
    assert_same(padded.values, torch.nn.utils.rnn.pad_sequence(sequences, True, -1, side))
    assert (padded.lengths.tolist(), label.tolist()) == (lengths, [1] * len(lengths))


def test_padding_by_field():
    samples = [
        {"ids": [5, 6, 7], "tags": [1, 1, 1], "box": np.ones(2), "name": "a"},
        {"ids": [], "tags": [2], "box": np.ones(2), "name": "b"},
    ]
    collate = data.PadCollate({"tags": -100}, fields=["ids", "tags"], multiple_of=4)
    batch = next(iter(data.DataLoader(samples, 2, collate_fn=collate, num_workers=1)))
    assert_same(batch["ids"], data.Padded(torch.tensor([[5, 6, 7, 0], [0, 0, 0, 0]]), torch.tensor([3, 0])))
    assert batch["tags"].values[1].tolist() == [2, -100, -100, -100]
    assert (batch["box"].shape, batch["name"]) == ((2, 2), ["a", "b"])
    with pytest.raises(KeyError, match="idz"):
        data.PadCollate(fields=["idz"])(samples)
    with pytest.raises(ValueError, match="field 'x'"):
        data.PadCollate()([{"x": torch.ones(1, 2)}, {"x": torch.ones(1, 3)}])


@pytest.mark.parametrize("base", [data.DistributedSampler, stock.DistributedSampler])
def test_a_subclass_may_do_without_padding_through_total_size(base):
    class Uneven(base):
        def __init__(self, dataset, rank):
            super().__init__(dataset, 3, rank, shuffle=False)
            self.total_size, self.num_samples = len(dataset), len(dataset[rank::3])

    shares = [flat(data.DataLoader(range(7), 2, sampler=Uneven(range(7), rank))) for rank in range(3)]
    assert shares == [[0, 3, 6], [1, 4], [2, 5]]


def test_the_loader_counts_epochs_and_leaves_the_samplers_own_alone():
    class Epochs(data.Dataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return self.epoch

    dataset = Epochs()
    sampler = data.DistributedSampler(dataset, 1, 0)
    loader = data.DataLoader(dataset, sampler=sampler)
    for epoch in range(3):
        dataset.set_epoch(loader.epoch)
        assert (flat(loader), sampler.epoch) == ([epoch], 0)


@pytest.mark.parametrize("kind", ["sampler", "stream"])
def test_loaders_that_share_an_epoch_count_their_own_until_one_is_set(kind):
    def make():
        if kind == "sampler":
            holder = data.DistributedSampler(range(30), 1, 0)
            return holder, [data.DataLoader(range(30), 30, sampler=holder) for _ in range(2)]
        holder = Dataset.from_dict({"n": range(30)}).to_iterable_dataset().shuffle(0)
        return holder, [data.DataLoader(holder, 30) for _ in range(2)]

    def order(loader):
        (batch,) = loader
        return (batch if kind == "sampler" else batch["n"]).tolist()

    alone = make()[1][0]
    epochs = [order(alone) for _ in range(3)]
    holder, (first, second) = make()
    assert [order(first), order(second)] == [epochs[0]] * 2  # As in torch, they can be read side by side.
    assert [order(first), order(first), order(second)] == [epochs[1], epochs[2], epochs[1]]
    holder.set_epoch(2)
    assert [order(first), order(second)] == [epochs[2], epochs[2]]
