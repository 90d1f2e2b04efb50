"""Each framework's helper path beside a bare loop, with the same loader and the same tiny training step.

python benchmarks/frameworks.py FOLDER    # of JPEGs, with one folder for each class
"""

from __future__ import annotations

import functools
import logging
import sys
import tempfile
import warnings

import torch
from harness import CORES, Contender, compare
from images import classic

import feedline
from feedline.data import default_collate

EPOCHS = 6  # In each run, so that what a framework does once counts for little.


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, labels):
        return {"loss": self.weight * x[:, 0].flatten()[0]}


class Epochs:
    """Each iteration is one call of `run`."""

    def __init__(self, run):
        self.run = run

    def __iter__(self):
        self.run()
        return iter(())


def loop(loader, backward=torch.Tensor.backward):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())

    def run():
        for batch in (batch for _ in range(EPOCHS) for batch in loader):
            backward(model(*batch.values() if isinstance(batch, dict) else batch)["loss"])
            optimizer.step()

    return Epochs(run)


def with_accelerate(loader):
    from accelerate import Accelerator

    from feedline.integrations.accelerate import prepare

    accelerator = Accelerator(cpu=True)
    return loop(prepare(accelerator, loader), accelerator.backward)


def with_lightning(loader):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(Model, lightning.LightningModule):
        def training_step(self, batch):
            return self(*batch.values() if isinstance(batch, dict) else batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Epochs(lambda: lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, **quiet).fit(Module(), loader))


def with_trainer(loader, folder):
    import transformers

    from feedline.integrations.transformers import Trainer

    class Uncached(Trainer):
        loader_options = {"cache": False}  # noqa: RUF012

    sizes = {"per_device_train_batch_size": loader.batch_size, "dataloader_num_workers": loader.num_workers}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
    args = transformers.TrainingArguments(folder, num_train_epochs=EPOCHS, use_cpu=True, **sizes, **quiet)
    trainer = Uncached(Model(), args, default_collate, loader.dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    return Epochs(trainer.train)


def run(title, dataset, batch_size, workers, folder):
    def contender(name, host):
        options = {"shuffle": True, "num_workers": workers, "cache": False}
        return Contender(name, lambda: host(feedline.DataLoader(dataset, batch_size, **options)))

    hosts = {"Lightning": with_lightning, "accelerate": with_accelerate}
    hosts["transformers"] = functools.partial(with_trainer, folder=folder)
    entries = [contender(*pair) for pair in hosts.items()]
    compare(title, EPOCHS * len(dataset), [contender("bare loop", loop)], entries, epochs=2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    photos = classic("jpegs", sys.argv[1], feedline.vision)
    files = feedline.datasets.Dataset.from_dict({"x": [path for path, _ in photos.samples], "labels": photos.targets})
    files = files.cast_column("x", feedline.datasets.Image()).with_transform({"x": photos.transform})
    rows = feedline.data.StackDataset(x=torch.randn(200_000, 50), labels=torch.arange(200_000))
    with tempfile.TemporaryDirectory() as scratch:
        run("JPEGs from the files, batch 64", files, 64, CORES, scratch)
        run("Tensors, batch 200, where the framework's own step is the bound", rows, 200, 0, scratch)
