"""The real frameworks, each on two gloo processes. jobs.py has the programs."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from helpers import run_ranks
from hypothesis import given
from hypothesis import strategies as st

from feedline import DataLoader
from feedline.datasets import Dataset
from feedline.streams.dealing import Dealing

ALL, FILTERED = list(range(48)), [n for n in range(72) if n % 3]


def run(framework, folder):
    run_ranks(folder, (Path(__file__).parent / "jobs.py").read_text(), framework, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def epochs(first, second):
    return [sorted(first[start : start + 24] + second[start : start + 24]) for start in range(0, len(first), 24)]


def check(ranks, name, samples, shuffled=True):
    """Every sample once an epoch, and after each resume the same samples and weights."""
    first, second = (rank[name]["whole"]["seen"] for rank in ranks)
    assert epochs(first, second) == [samples] * 3, name
    assert (first[:24] != first[24:48]) == shuffled, name
    for rank in ranks:
        assert rank[name]["resumed"] == [rank[name]["whole"]] * len(rank[name]["resumed"]), name


def test_lightning(tmp_path):
    ranks = run("lightning", tmp_path)
    check(ranks, "map", ALL)
    check(ranks, "stream", FILTERED)
    assert "LoaderStates" in ranks[1]["refusal"]
    assert sorted(n for rank in ranks for ids, _ in rank["predict"] for n in ids) == ALL
    assert ranks[0]["predict"][0][1] == ["DataLoader", 5, "skip", False]


def test_accelerate(tmp_path):
    ranks = run("accelerate", tmp_path)
    for name in ("map", "sampler", "stream", "lanes", "split", "pipe", "iterable"):
        check(
            ranks, name, FILTERED if name in ("stream", "split") else ALL, name not in ("sampler", "split", "iterable")
        )
        assert ranks[0][name]["syncs"] == [False, False, False, True, False, True] * 3, name
    for name in ("helper table", "helper stream", "plain table", "plain stream"):
        assert ranks[0][name] == list(range(43)), name
    assert "would divide it again" in ranks[1]["refusal"]


def test_transformers(tmp_path):
    ranks = run("transformers", tmp_path)
    for name, samples in (("map", ALL), ("stream", FILTERED), ("table", ALL)):
        check(ranks, name, samples)
    for name, samples in (("stock map", ALL), ("stock stream", FILTERED)):
        assert epochs(ranks[0][name], ranks[1][name]) == [samples] * 3
    assert ranks[0]["predict"] == list(range(43))


@pytest.mark.filterwarnings("ignore")
def test_lightning_skips_no_batch_of_a_stream_without_the_callback(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.extend(batch["id"].tolist())
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(steps, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, **quiet)
        trainer.fit(Module(), DataLoader(Dataset.from_dict({"id": range(20)}).to_iterable_dataset(), 4), **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")

    seen = []
    fit(2)
    fit(7, ckpt_path=tmp_path / "last.ckpt")
    assert seen == [*range(20), *range(8)]


@given(st.integers(1, 40), st.integers(2, 4), st.integers(1, 4), st.booleans(), st.booleans(), st.booleans())
def test_batches_are_dealt_as_accelerate_deals_them(rows, world, size, pads, drop_last, splits):
    from accelerate.data_loader import BatchSamplerShard

    batches = torch.utils.data.BatchSampler(range(rows), size * world if splits else size, drop_last)
    for rank in range(world):
        theirs = [n for batch in BatchSamplerShard(batches, world, rank, splits, pads) for n in batch]
        assert Dealing(rank, world, size, pads, drop_last).places(rows).tolist() == theirs


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("format", "kind"), [("numpy", torch.Tensor), ("jax", jax.Array)])
@pytest.mark.filterwarnings("ignore:os.fork")
def test_tables_and_streams_come_out_as_tensors_or_jax_arrays(format, kind, workers):
    table = Dataset.from_dict({"id": range(10), "x": np.ones((10, 2))})
    for dataset in (table, table.to_iterable_dataset(), table.to_iterable_dataset().map(lambda row: {"x": [1.0, 1.0]})):
        batches = list(DataLoader(dataset.with_format(format), 4, num_workers=workers))
        assert all(isinstance(column, kind) for batch in batches for column in batch.values())
        assert (np.concatenate([batch["id"] for batch in batches]).tolist(), batches[0]["x"].shape) == (
            [*range(10)],
            (4, 2),
        )
