"""Fits in Lightning that note their batches, and keep a checkpoint from each place where one can be taken."""

import io
import json
import logging
import os
import random
import signal

import lightning
import torch
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities import CombinedLoader

from feedline.data import DataLoader, DistributedSampler, IterableDataset, StatefulDataLoader
from feedline.datapipes.iter import IterableWrapper
from feedline.datasets import Dataset

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Noisy:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"id": index * 1000 + random.randrange(1000)}


class Counting(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return ({"id": n} for n in range(self.size))


class Endless(IterableDataset):
    """Each pass goes on where the last was left."""

    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield {"id": self.at}

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def sampled(kind, steps):
    return DataLoader(Noisy(2 * steps), 2, sampler=kind(range(2 * steps), 1, 0), seed=1)


def stream(steps):
    return Dataset.from_dict({"id": range(2 * steps)}).to_iterable_dataset(2)


LOADERS = {
    "map": lambda steps: DataLoader(Noisy(2 * steps), 2, shuffle=True, seed=steps),
    "stateful": lambda steps: StatefulDataLoader(Noisy(2 * steps), 2, shuffle=True),
    "generator": lambda steps: DataLoader(
        Noisy(2 * steps), 2, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "torch's sampler": lambda steps: sampled(torch.utils.data.DistributedSampler, steps),
    "our sampler": lambda steps: sampled(DistributedSampler, steps),
    "stream": lambda steps: DataLoader(stream(steps).shuffle(0), 2, seed=1),
    "pipe": lambda steps: DataLoader(IterableWrapper(list(Counting(2 * steps))).shuffle(), 2, seed=1),
    "iterable": lambda steps: DataLoader(Counting(2 * steps), 2),
    "endless": lambda steps: DataLoader(Endless(), 2),
}


def loaders(names, mode=None):
    """Of 4 steps, or several that are combined, of which the second has 5 steps and the others have 2."""
    if mode is None:
        return LOADERS[names](4)
    return CombinedLoader([LOADERS[name](5 if place == 1 else 2) for place, name in enumerate(names)], mode)


def ids(batch):
    return list(map(ids, batch)) if isinstance(batch, list) else batch and batch["id"].tolist()


class InMemory(CheckpointIO):
    def __init__(self, checkpoint):
        self.checkpoint = checkpoint

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, file := io.BytesIO())
        self.checkpoint = file.getvalue()

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return torch.load(io.BytesIO(self.checkpoint), weights_only=True)

    def remove_checkpoint(self, path):
        pass


class Module(lightning.LightningModule):
    """`cuts` has each checkpoint with its place, and the number of batches that were trained on before it."""

    def __init__(self, places=(), estimates=False, sigterm_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.places, self.estimates, self.sigterm_at = places, estimates, sigterm_at
        self.seen, self.cuts = [], []

    def cut(self, place):
        if place in self.places:
            self.trainer.save_checkpoint("unused", weights_only=False)
            self.cuts.append((place, len(self.seen), self.trainer.strategy.checkpoint_io.checkpoint))

    def training_step(self, batch):
        self.cut("within a step")
        self.seen.append(ids(batch))
        if len(self.seen) == self.sigterm_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.weight * 1

    def validation_step(self, batch):
        pass

    def on_train_batch_end(self, *_):
        self.cut("step")

    def on_validation_end(self):
        self.cut("validation")

    def on_train_epoch_end(self):
        self.cut("epoch")

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters())


def fit(module, loader, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options = {"max_epochs": 99 if "max_steps" in options else 3, "enable_checkpointing": False} | options
    trainer = lightning.Trainer(accelerator="cpu", devices=1, plugins=[InMemory(checkpoint)], **quiet, **options)
    trainer.fit(module, loader, [0] if "val_check_interval" in options else None, ckpt_path=checkpoint and __file__)
    return module


STORED_FITS = {
    "map": ("map", None, {}),
    "limited": ("torch's sampler", None, {"limit_train_batches": 3}),
    "stream": ("stream", None, {}),
    "limited stream": ("stream", None, {"limit_train_batches": 3, "max_steps": 9}),
    "cycle": (("map", "map"), "max_size_cycle", {}),
    "longest": (("stream", "pipe"), "max_size", {}),
}

if __name__ == "__main__":  # With the first release on the path, this prints stored/0.1/frameworks/lightning.json.
    stored = {}
    for name, (names, mode, options) in STORED_FITS.items():
        whole = fit(Module(["step", "epoch"]), loaders(names, mode), **options)
        cuts = [(done, torch.load(io.BytesIO(file))["loops"]["fit_loop"]) for _, done, file in whole.cuts[2:6]]
        stored[name] = {"seen": whole.seen, "cuts": cuts}
    print(json.dumps(stored, separators=(",", ":")))
