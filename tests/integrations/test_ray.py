"""The Ray executor on three nodes, against the local run."""

import sys
from pathlib import Path

import pytest
from helpers import script
from ray_cluster import can_isolate, run_isolated

from feedline import DataLoader
from feedline.datasets import Dataset

JOB = """
    import itertools, os, random, sys
    import numpy as np, psutil, pytest, ray, torch
    sys.path.insert(0, sys.argv[1])
    from helpers import assert_same, through_json
    from ray_cluster import cluster
    from feedline import DataLoader, load_dataset
    from feedline.datapipes.iter import IterableWrapper
    from feedline.datasets import ClassLabel, Dataset
    from feedline.vision import transforms as t
    from feedline.vision.datasets import ImageFolder

    ON_RAY = {"num_workers": 2, "executor": "ray"}

    class Drawing:
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return index, np.full(20_000, random.random(), np.float32)

    def node(_):
        return {"node": ray.get_runtime_context().get_node_id()}

    def same_as_local(dataset, size, **options):
        places = {}, {"num_workers": 2}, ON_RAY
        inline, local, away = (DataLoader(dataset(), size, seed=0, **options, **more) for more in places)
        for ours, theirs, plain in itertools.zip_longest(away, local, inline):
            assert_same([ours, theirs], [plain] * 2)
            assert through_json(away.state_dict()) == through_json(local.state_dict())
        return ours or theirs

    with cluster([2, 2]) as nodes:
        chain = t.Compose([t.RandomResizedCrop(80), t.ToTensor()])
        same_as_local(lambda: ImageFolder(sys.argv[2], chain), 5, shuffle=True)[0].add_(1)
        same_as_local(lambda: IterableWrapper(range(99)).shuffle().map(lambda n: n + random.random()), 7)

        table = Dataset.from_dict({"id": range(300), "y": [0, 1] * 150}).cast_column("y", ClassLabel(names=["a", "b"]))
        table.to_parquet(parquet := f"{sys.argv[3]}/a.parquet", 20)
        def stream():
            rows = load_dataset("parquet", data_files=parquet, split="train", streaming=True).shuffle(0)
            return rows.filter(lambda row: random.random() < 0.9).with_format("torch")
        same_as_local(stream, 16)

        mapped = table.map(node, executor="ray", num_proc=2)
        assert (mapped["id"][:], len(set(mapped["node"]))) == (list(range(300)), 2)
        back = Dataset.from_ray(table.to_ray())
        assert (back.to_dict(), back.features) == (table.to_dict(), table.features)

        table.save_to_disk(saved := f"{sys.argv[3]}/saved")
        mapped_here = Dataset.load_from_disk(saved)
        os.rename(saved, saved + "-unseen")
        with pytest.raises(FileNotFoundError, match="every node needs the data"):
            list(DataLoader(mapped_here, 9, num_workers=1, executor="ray"))

        expected, batches = list(DataLoader(Drawing(), 4, True, seed=0)), []
        for batch in DataLoader(Drawing(), 4, True, seed=0, **ON_RAY):
            batches.append(batch)
            if len(batches) == 10:
                nodes.remove_node(next(iter(nodes.worker_nodes)), allow_graceful=False)
        assert_same(batches, expected)
    print("done")
"""


@pytest.mark.skipif(not can_isolate(), reason="needs a network namespace")
def test_ray_gives_the_local_batches_and_states_and_survives_a_lost_node(tmp_path, folder):
    command = [*script(tmp_path, JOB), Path(__file__).parents[1], folder, tmp_path]
    done = run_isolated(command, capture_output=True, text=True)
    assert "done\n" in done.stdout, done.stderr
    assert "was lost" in done.stderr


def test_without_a_cluster_or_the_extra_the_error_says_what_to_do(monkeypatch):
    with pytest.raises(RuntimeError, match=r"ray\.init"):
        list(DataLoader([1], num_workers=1, executor="ray"))
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"feedline\[ray\]"):
        Dataset.from_dict({"a": [1]}).map(dict, executor="ray")
