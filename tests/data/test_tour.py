"""The everyday uses of a loader, one by one."""

import pytest
import torch
from helpers import assert_same, flat

from feedline import data


class Plain:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index


def test_anything_with_a_length_and_items_loads():
    assert [batch.tolist() for batch in data.DataLoader(Plain(), 5)] == [[0, 1, 2, 3, 4], [5, 6, 7]]


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [16] * 6 + [4]), (True, [16] * 6)])
def test_tensors_are_batched_and_shuffled(drop_last, sizes):
    dataset = data.TensorDataset(torch.randn(100, 4), torch.arange(100)[:, None])
    assert [part.shape for part in dataset[0]] == [(4,), (1,)]
    batches = list(data.DataLoader(dataset, batch_size=16, shuffle=True, drop_last=drop_last))
    assert [(x.shape, y.shape) for x, y in batches] == [((size, 4), (size, 1)) for size in sizes]
    assert all(torch.equal(x, dataset.tensors[0][y[:, 0]]) for x, y in batches)


def test_a_weighted_sampler_leaves_out_what_has_no_weight():
    sampler = data.WeightedRandomSampler([0, 0, 1, 1, 1, 1], num_samples=400, replacement=True)
    assert set(flat(data.DataLoader(data.TensorDataset(torch.arange(6)), sampler=sampler))) == {2, 3, 4, 5}


def test_datasets_combine():
    dataset = data.TensorDataset(torch.arange(10), torch.arange(10) * 10)
    assert data.Subset(dataset, [3, 1, 4])[0] == (3, 30)
    assert len(data.ConcatDataset([dataset, dataset])) == 20
    assert data.StackDataset(torch.arange(5), torch.arange(5) * 2)[2] == (2, 4)
    assert flat(data.DataLoader(data.Subset(dataset, range(8, 10)))) == [8, 9]


def test_an_iterable_is_batched_in_order():
    class Ten(data.IterableDataset):
        def __iter__(self):
            yield from range(10)

    assert [batch.tolist() for batch in data.DataLoader(Ten(), 4)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_an_iterable_shards_itself_by_worker():
    class Strided(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            yield from range(10) if info is None else range(info.id, 10, info.num_workers)

    assert sorted(flat(data.DataLoader(Strided(), 4, num_workers=2))) == list(range(10))


def test_a_collate_fn_gets_the_list_of_samples():
    loader = data.DataLoader(Plain(), 4, collate_fn=lambda batch: torch.tensor(batch) * 10)
    assert [batch.tolist() for batch in loader] == [[0, 10, 20, 30], [40, 50, 60, 70]]


def test_explain_says_what_runs_where_and_what_holds(capsys):
    text = data.DataLoader(Plain(), 2, sampler=[0, 1], num_workers=2).explain()
    assert capsys.readouterr().out == f"{text}\n"
    assert "2 processes, because user code holds the GIL: Plain.__getitem__" in text
    assert "replaying list's indices" in text
    dataset = data.TensorDataset(torch.zeros(4))
    text = data.DataLoader(dataset, sampler=data.DistributedSampler(dataset, 2, 0), num_workers=2).explain()
    assert "runs: inline" in text
    assert "resume on other ranks: yes" in text


def test_a_list_of_ready_samples_needs_no_processes():
    samples = [(torch.full((2,), n), n, str(n)) for n in range(9)]
    loader = data.DataLoader(samples, 4, num_workers=2)
    assert "runs: inline" in loader.explain()
    assert_same(list(loader), list(torch.utils.data.DataLoader(samples, 4)))
    assert "processes" in data.DataLoader([Plain()], num_workers=2).explain()
