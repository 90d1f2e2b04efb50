"""Loaders under our `prepare`. prepared_jobs.py has the programs for two processes."""

import itertools
import json
from pathlib import Path

import accelerate
import pytest
from helpers import run_ranks

from feedline.data import DataLoader, IterableDataset, StatefulDataLoader
from feedline.integrations.accelerate import prepare, skip_first_batches

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    run_ranks(folder, (HERE / "prepared_jobs.py").read_text(), folder, HERE.parent / "stored/0.1/frameworks")
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_two_processes(ranks):
    """One test, so that the processes start once however the tests are spread."""
    first, second = ranks
    assert len(first["tensor_parallel"]) == 5
    for name, seen in first["tensor_parallel"].items():
        assert seen == second["tensor_parallel"][name], name
        assert seen["resumed"] == seen["whole"], name
        assert sorted(n // 1000 for n in seen["whole"]) == sorted([*range(24)] * 2), name
        assert len({n % 1000 for n in seen["whole"]}) > 40, name

    for name, passes in first["drifting"].items():
        for ours, theirs in zip(passes, second["drifting"][name], strict=True):
            assert sorted(ours + theirs) == list(range(24)), name
        assert len(passes) == 1 or passes[0] != passes[1], name

    assert set(first["gathered"].pop("divided among workers")) == set(range(21))
    assert first["gathered"] == {name: [*range(21)] for name in ("iterable", "iterable in a worker", "lists")}
    assert "Counting begins with another sample in each process" in second["refused"]["other samples"]

    for rank in ranks:
        assert len(rank["stored"]) == 18
        for name, (rest, expected) in rank["stored"].items():
            assert rest == expected, name


class OwnSampler:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __iter__(self):
        return iter([self.epoch, self.epoch + 4])


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_state_from_an_epochs_last_step_goes_on_with_the_next_epoch(accelerator, kind):
    loader, resumed = (prepare(accelerator, kind(range(8), sampler=OwnSampler())) for _ in range(2))
    resumed.load_state_dict([loader.state_dict() for _ in loader][-1])
    assert [int(batch) for _ in range(resumed.epoch, 3) for batch in resumed] == [1, 5, 2, 6]


def test_an_evaluation_that_was_cut_short_starts_over_after_a_resume(accelerator, tmp_path):
    training, evaluation = (prepare(accelerator, DataLoader(range(4))) for _ in range(2))
    for _ in training:
        for _ in evaluation:
            break
        accelerator.save_state(tmp_path)
        break
    accelerator.load_state(tmp_path)
    assert [list(map(int, loader)) for loader in (training, evaluation)] == [[1, 2, 3], [0, 1, 2, 3]]


def test_batches_are_skipped_once_or_not_at_all(accelerator):
    loader = prepare(accelerator, DataLoader(range(4)))
    with pytest.raises(TypeError, match=r"feedline\.integrations\.accelerate\.skip_first_batches"):
        accelerator.skip_first_batches(loader, 1)
    assert list(map(int, itertools.islice(skip_first_batches(loader, 1), 1))) == [1]
    loader.load_state_dict(loader.state_dict())
    assert list(map(int, skip_first_batches(loader, 2))) == [2, 3]


def test_a_loader_is_not_divided_twice(accelerator):
    assert prepare(accelerator, loader := prepare(accelerator, DataLoader(range(4)))) is loader
    with pytest.raises(ValueError, match="divided this loader already"):
        prepare(accelerator, accelerator.prepare(DataLoader(range(4))))


class WithoutLength(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


@pytest.mark.parametrize("size", [0, 1, 3])
def test_the_last_batch_is_known_without_a_length(accelerator, size):
    loader = prepare(accelerator, DataLoader(WithoutLength(size)))
    assert [(int(batch), loader.end_of_dataloader) for batch in loader] == [(n, n == size - 1) for n in range(size)]


def test_a_batch_that_was_only_read_ahead_comes_after_a_resume(accelerator):
    loader, resumed = (prepare(accelerator, DataLoader(WithoutLength(4))) for _ in range(2))
    states = [loader.state_dict() for _ in loader]
    resumed.load_state_dict(states[1])
    assert list(map(int, resumed)) == [2, 3]
