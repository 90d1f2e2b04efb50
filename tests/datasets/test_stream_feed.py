"""How our loader runs a stream."""

import multiprocessing

import pytest
from torch.utils.data._utils.collate import default_collate_fn_map

from feedline import DataLoader, datasets
from feedline.datasets._stream.table_shards import TableShards
from feedline.datasets.distributed import split_dataset_by_node


def stream():
    return datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset()


def doubled(row):
    return {"id": 2 * row["id"]}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_collator_is_used(workers, monkeypatch):
    loader = DataLoader(stream(), 4, num_workers=workers)
    assert [batch["id"].tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, collate_fn_map: f"sum {sum(batch)}")
    assert list(loader) == [{"id": "sum 6"}, {"id": "sum 22"}]


def test_all_workers_start_before_anything_is_read(monkeypatch):
    before, sizes, alive = set(multiprocessing.active_children()), TableShards.sizes, []

    def noting(self, shard):
        alive.append(len(set(multiprocessing.active_children()) - before))
        return sizes(self, shard)

    monkeypatch.setattr(TableShards, "sizes", noting)
    assert len(list(DataLoader(stream().map(doubled), 4, num_workers=3))) == 2
    assert alive[0] == 3


@pytest.mark.parametrize("buffer_size", [1, 100])
@pytest.mark.parametrize(("saver", "loader"), [(0, 1), (1, 0)])
def test_a_rank_goes_on_from_the_state_of_one_that_had_delivered_other_rows(saver, loader, buffer_size):
    def on_rank(rank):
        rows = datasets.Dataset.from_dict({"id": range(21)}).to_iterable_dataset().shuffle(0, buffer_size=buffer_size)
        return DataLoader(split_dataset_by_node(rows, rank, 2), 5)

    expected = [batch["id"].tolist() for batch in on_rank(loader)]
    assert list(map(len, expected)) == [[5, 5, 1], [5, 4, 1]][loader]
    batches = iter(first := on_rank(saver))
    next(batches), next(batches)
    (second := on_rank(loader)).load_state_dict(first.state_dict())
    assert [batch["id"].tolist() for batch in second] == expected[2:]
