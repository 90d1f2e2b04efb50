"""Trains a tiny model in one framework on two processes: uninterrupted, and then stopped and resumed.

torchrun jobs.py FRAMEWORK FOLDER. Each rank writes what it saw to FOLDER/RANK.json.
"""

import json
import logging
import os
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

from feedline import DataLoader
from feedline.datapipes.iter import IterableWrapper
from feedline.datasets import Dataset
from feedline.datasets.distributed import split_dataset_by_node

FOLDER, RANK = Path(sys.argv[2]), int(os.environ["RANK"])
EPOCHS, BATCH = 3, 4


def table(rows=48):
    return Dataset.from_dict(
        {"id": range(rows), "x": np.random.default_rng(0).normal(size=(rows, 3)), "s": ["s"] * rows}
    )


def noisy(row):
    return {"x": np.array(row["x"]) + random.random()}


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = table().remove_columns("s").with_format("torch")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] | {"x": self.rows[index]["x"] + random.random()}


def filtered():
    """48 rows, of which each of the two shards has half."""
    stream = table(72).remove_columns("s").to_iterable_dataset(2).filter(lambda row: row["id"] % 3)
    return stream.map(noisy).with_format("torch")


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(table().remove_columns("s").with_format("torch"))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = torch.nn.Linear(3, 1), []

    def forward(self, id, x, labels=None):
        self.seen += id.tolist()
        return {"loss": (self.layer(x.float())[:, 0] - id / 50).square().mean(), "logits": id}

    def report(self, before=None):
        return {"seen": (before or {"seen": []})["seen"] + self.seen, "weights": self.layer.weight[0].tolist()}


def lightning_runs():
    import lightning

    from feedline.integrations.lightning import LoaderStates

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def predict_step(self, batch):
            loader = self.trainer.predict_dataloaders
            return batch["id"].tolist(), [type(loader).__name__, loader.seed, loader.on_error, loader.cache]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    def trainer(*callbacks, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        where = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "default_root_dir": FOLDER}
        return lightning.Trainer(max_epochs=EPOCHS, callbacks=list(callbacks), **quiet, **where, **options)

    def stream():
        return split_dataset_by_node(filtered().shuffle(0), RANK, 2, "examples")

    cases = {
        "map": (lambda: DataLoader(Noisy(), BATCH, shuffle=True, seed=1, num_workers=1), []),
        "stream": (lambda: DataLoader(stream(), BATCH, seed=1), [LoaderStates()]),
    }
    for name, (make, callbacks) in cases.items():
        saving = {"dirpath": FOLDER / name, "save_top_k": -1}
        by_step = lightning.pytorch.callbacks.ModelCheckpoint(**saving, filename="{step}", every_n_train_steps=2)
        by_epoch = lightning.pytorch.callbacks.ModelCheckpoint(**saving, filename="{epoch}")
        trainer(by_step, by_epoch, *callbacks).fit(whole := Module(), make())
        resumed = []
        for file, steps in (("step=4", 4), ("step=6", 6), ("step=8", 8), ("epoch=0", 6)):
            trainer(*callbacks, enable_checkpointing=False).fit(
                rest := Module(), make(), ckpt_path=FOLDER / name / f"{file}.ckpt"
            )
            resumed.append(rest.model.report({"seen": whole.model.seen[: steps * BATCH]}))
        yield name, {"whole": whole.model.report(), "resumed": resumed}
    try:
        cases["stream"][0]().load_state_dict(torch.load(FOLDER / "stream" / "step=4.ckpt")["feedline"][1 - RANK][0])
    except ValueError as error:
        yield "refusal", str(error)
    options = {"seed": 5, "on_error": "skip", "cache": False}
    yield "predict", trainer().predict(Module(), DataLoader(Noisy(), BATCH, **options))


def accelerate_runs():
    from accelerate import Accelerator

    from feedline.integrations.accelerate import prepare

    def run(make, name, load=None):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4), Model()
        wrapped, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
        loader, syncs = prepare(accelerator, make()), []
        if load is not None:
            accelerator.load_state(FOLDER / f"{name}{load}")
        for _ in range(loader.epoch, EPOCHS):
            for batch in loader:
                with accelerator.accumulate(wrapped):
                    accelerator.backward(wrapped(**batch)["loss"])
                    optimizer.step()
                    optimizer.zero_grad()
                syncs.append(accelerator.sync_gradients)
                if load is None and len(syncs) in (4, 6, 10):
                    accelerator.save_state(FOLDER / f"{name}{len(syncs)}")
        accelerator.wait_for_everyone()
        return model, syncs

    rows = table().remove_columns("s").with_format("torch")
    cases = {
        "map": lambda: DataLoader(Noisy(), BATCH, shuffle=True, num_workers=1),
        "sampler": lambda: DataLoader(Noisy(), batch_sampler=np.arange(48).reshape(-1, BATCH).tolist()),
        "stream": lambda: DataLoader(filtered().shuffle(), BATCH),
        "lanes": lambda: DataLoader(rows.to_iterable_dataset().shuffle(0), BATCH),
        "split": lambda: DataLoader(split_dataset_by_node(filtered(), RANK, 2), BATCH, stop_together=True),
        "pipe": lambda: DataLoader(IterableWrapper(list(rows)).shuffle().map(lambda row: row | noisy(row)), BATCH),
        "iterable": lambda: DataLoader(Counting(), BATCH),
    }
    for name, make in cases.items():
        whole, syncs = run(make, name)
        resumed = [run(make, name, n)[0].report({"seen": whole.seen[: n * BATCH]}) for n in (4, 6, 10)]
        yield name, {"whole": whole.report(), "resumed": resumed, "syncs": syncs}

    accelerator, odd = Accelerator(cpu=True), rows.take(43)
    for name, dataset in (("table", odd), ("stream", odd.to_iterable_dataset().filter(bool))):
        for way, loader in (
            ("helper", prepare(accelerator, DataLoader(dataset, BATCH))),
            ("plain", accelerator.prepare(DataLoader(dataset, BATCH))),
        ):
            yield f"{way} {name}", [n for batch in loader for n in accelerator.gather_for_metrics(batch["id"]).tolist()]
    try:
        accelerator.dataloader_config.dispatch_batches = False
        list(accelerator.prepare(cases["split"]()))
    except RuntimeError as error:
        yield "refusal", str(error)


def transformers_runs():
    import transformers

    from feedline.integrations.transformers import Trainer

    transformers.logging.set_verbosity_error()

    def run(kind, dataset, name, load=None):
        quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
        sizes = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": 2, "max_steps": 3 * EPOCHS}
        saving = {"save_steps": 1, "save_strategy": "no" if load else "steps", "label_names": ["id"]}
        args = transformers.TrainingArguments(FOLDER / name, **quiet, **sizes, **saving, learning_rate=0.1)
        trainer = kind(model := Model(), args, train_dataset=dataset)
        trainer.train(load and str(FOLDER / load))
        return model, trainer

    for name, make in (("map", Noisy), ("stream", lambda: filtered().shuffle(0))):
        whole, _ = run(Trainer, make(), name)
        cuts = [(n, run(Trainer, make(), "rest", f"{name}/checkpoint-{n}")[0]) for n in (2, 3, 4)]
        resumed = [model.report({"seen": whole.seen[: 2 * n * BATCH]}) for n, model in cuts]
        yield name, {"whole": whole.report(), "resumed": resumed}
        yield f"stock {name}", run(transformers.Trainer, make(), f"stock {name}")[0].seen
    stock, (ours, trainer) = run(transformers.Trainer, table(), "stock")[0], run(Trainer, table(), "ours")
    rest = run(Trainer, table(), "rest", "stock/checkpoint-4")[0]
    yield "table", {"whole": stock.report(), "resumed": [ours.report(), rest.report({"seen": stock.seen[:32]})]}
    yield "predict", trainer.predict(table(43)).predictions.tolist()


warnings.simplefilter("ignore")
(FOLDER / f"{RANK}.json").write_text(json.dumps(dict(globals()[f"{sys.argv[1]}_runs"]())))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
