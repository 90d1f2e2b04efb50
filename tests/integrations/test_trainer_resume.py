"""Our `transformers.Trainer` on one process, resumed from each checkpoint."""

import json
import random
from pathlib import Path

import accelerate
import pytest
import torch
import transformers

from feedline.datasets import Dataset
from feedline.integrations.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore")
TABLE = Dataset.from_dict({"id": range(12)})
DATA = {"table": lambda: TABLE, "stream": lambda: TABLE.to_iterable_dataset(2).shuffle(0)}
STORED = Path(__file__).parents[1] / "stored/0.1/frameworks/transformers.json"


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, id):
        self.seen.append(id.tolist())
        return {"loss": self.weight.sum()}


def noisy(rows):
    return {"id": torch.tensor([row["id"] * 1000 + random.randrange(1000) for row in rows])}


def trainer(name, folder, kind=Trainer, saves=False):
    """Three epochs of three steps, each of two batches."""
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 9}
    args = transformers.TrainingArguments(
        folder, **quiet, **sizes, save_steps=1, save_strategy="steps" if saves else "no"
    )
    return kind(Model(), args, noisy, DATA[name]())


def seen(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    return trainer.model.seen


class WithoutTheHook(Trainer):
    """It skips as transformers 5.5 does, where a subclass has no say in that."""

    def get_resumed_dataloader(self, dataloader, num_batches):
        return accelerate.skip_first_batches(dataloader, num_batches)


@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize("kind", [Trainer, WithoutTheHook])
def test_resume_is_exact(name, kind, tmp_path, monkeypatch):
    if kind is WithoutTheHook:
        monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader", raising=False)
    whole = seen(trainer(name, tmp_path, kind, saves=True))
    for step in (2, 3, 4):
        assert seen(trainer(name, tmp_path, kind), tmp_path / f"checkpoint-{step}") == whole[2 * step :], step


def test_a_release_that_cannot_resume_is_refused(tmp_path, monkeypatch):
    seen(trainer("stream", tmp_path, saves=True))
    for name in ("get_resumed_dataloader", "_run_epoch"):
        monkeypatch.delattr(transformers.Trainer, name, raising=False)
    with pytest.raises(RuntimeError, match=r"Use transformers 5\.5 or later"):
        seen(trainer("stream", tmp_path), tmp_path / "checkpoint-2")


@pytest.mark.parametrize("name", DATA)
def test_a_checkpoint_from_the_start_of_a_step_has_that_steps_batches_still_to_come(name, tmp_path):
    class AsOnSigterm(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            first._save_checkpoint(first.model, None)

    (first := trainer(name, tmp_path)).add_callback(AsOnSigterm())
    whole = seen(first)
    for step in (2, 3, 4):
        assert seen(trainer(name, tmp_path), tmp_path / f"checkpoint-{step}") == whole[2 * step :], step


@pytest.mark.parametrize("name", DATA)
def test_checkpoints_of_the_first_release_go_on_exactly(name, tmp_path):
    stored = json.loads(STORED.read_text())[name]
    seen(trainer(name, tmp_path, saves=True))
    for step, saved in stored["states"]:
        torch.save(saved, tmp_path / f"checkpoint-{step}" / "feedline_0.bin")
        assert seen(trainer(name, tmp_path), tmp_path / f"checkpoint-{step}") == stored["seen"][2 * step :], step


def store(folder):
    """What STORED holds, if this is called with the first release on the path."""
    for name in DATA:
        whole = seen(trainer(name, folder, saves=True))
        states = [(step, torch.load(f"{folder}/checkpoint-{step}/feedline_0.bin")) for step in (2, 3, 4)]
        yield name, {"seen": whole, "states": states}
