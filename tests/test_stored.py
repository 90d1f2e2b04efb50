"""What earlier releases wrote still opens, and gives the same rows."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_same
from stored import cases

from feedline.datasets import load_from_disk

STORED = Path(__file__).parent / "stored" / "0.1"


def assert_holds(dataset, numbers):
    assert dataset.features == cases.features()
    for row, number in zip(dataset, numbers, strict=True):
        assert_same(row, cases.rows()[number])


def test_a_saved_dataset_opens():
    assert_holds(load_from_disk(STORED / "dataset"), range(5))


def test_saved_splits_open():
    splits = load_from_disk(STORED / "splits")
    assert list(splits) == ["train", "test"]
    assert_holds(splits["train"], [3, 0, 4])
    assert_holds(splits["test"], [2, 1])


@pytest.mark.parametrize("name", cases.STATES)
def test_a_saved_state_resumes(name, tmp_path):
    saved = json.loads((STORED / f"{name}.json").read_text())
    torch.manual_seed(99)  # Not the seed that it was saved under.
    source = cases.STATES[name](tmp_path)
    source.load_state_dict(saved["state"])
    assert cases.plain(list(source)) == saved["rest"] != []
