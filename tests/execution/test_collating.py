"""Collation against torch's, on odd inputs and under its global settings."""

import collections
import itertools
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from helpers import Made, assert_same, flat
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import tv_tensors

from feedline.data import DataLoader, StackDataset, TensorDataset, default_collate

StockLoader = torch.utils.data.DataLoader
LARGE = torch.ones(100, 100)
VALUES = [1, True, 2**63, 2**53 + 1, 1.5, "a", None, np.int8(3), np.float32(0.1), np.array(2), np.array([2.5])]
VALUES += [torch.tensor(2), torch.tensor([2.5]), torch.tensor(1.0, requires_grad=True), [1], (1, 2), [], {"a": 1}]
VALUES += [collections.OrderedDict(a=1), LARGE, LARGE.half(), LARGE.numpy().T, tv_tensors.Mask(LARGE)]
VALUES += [torch.nn.Parameter(LARGE)]


@pytest.mark.filterwarnings("ignore")
def test_whatever_pair_torch_collates_gives_the_same():
    collated = 0
    for pair in itertools.product(VALUES, repeat=2):
        try:
            expected = torch.utils.data.default_collate(pair)
        except Exception:
            continue
        assert_same(default_collate(pair), expected)
        collated += 1
    assert collated > 100


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [torch.Tensor, Mapping])
@pytest.mark.parametrize("rows", [TensorDataset(LARGE), Made(100, lambda _: (LARGE,))], ids=["tensors", "own"])
def test_a_collator_in_torchs_table_is_called(monkeypatch, rows, kind, workers):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: len(batch))
    for dataset in (rows, StackDataset(x=rows)):
        assert_same(list(DataLoader(dataset, 60, num_workers=workers)), list(StockLoader(dataset, 60)))


@pytest.mark.parametrize("dataset", [np.ones((4, 2)), [(1, 2.0, np.ones(2), torch.ones(2))] * 4], ids=["array", "list"])
def test_numbers_and_arrays_go_to_the_default_device(dataset):
    with torch.device("meta"):
        batch = next(iter(DataLoader(dataset, 2)))
        expected = torch.utils.data.default_collate([dataset[0], dataset[1]])
    assert [part.device for part in batch] == [part.device for part in expected]


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_with_workers_labels_that_the_loop_edits_change_in_the_next_epoch(make):
    labels = make([0] * 3000)
    loader = DataLoader(labels, 10, num_workers=1)
    batches = iter(loader)
    labels[-1] = 7
    assert (flat(batches)[-1], flat(loader)[-1]) == (0, 7)


def test_labels_in_shared_memory_change_at_once():
    labels = torch.zeros(3000).share_memory_()
    batches = iter(DataLoader(labels, 10, num_workers=1))
    labels[-1] = 7
    assert flat(batches)[-1] == 7
