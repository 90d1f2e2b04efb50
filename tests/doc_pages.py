"""Runs the code of pages, with the files and names that they take for granted: doc_pages.py PHOTOS PAGE..."""

import contextlib
import hashlib
import os
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import torch
from ray_cluster import cluster
from servers import HubServer


def tokenizer(texts):
    return {"input_ids": [list(text.encode()) for text in texts]}


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model = Model(3, 1)
    return module


def write_cifar():
    """A root with nothing missing, so that nothing is downloaded."""
    from feedline.vision.datasets import CIFAR10

    def write(name, record):
        Path("data", CIFAR10.base_folder, name).write_bytes(data := pickle.dumps(record, 2))
        return [name, hashlib.md5(data).hexdigest()]

    Path("data", CIFAR10.base_folder).mkdir(parents=True)
    batch = {"data": np.zeros((4, 3072), np.uint8), "labels": [0] * 4}
    CIFAR10.train_list, CIFAR10.test_list = [write("data_batch_1", batch)], [write("test_batch", batch)]
    CIFAR10.meta = CIFAR10.meta | {"md5": write("batches.meta", {"label_names": ["a"]})[1]}
    CIFAR10.url = "http://127.0.0.1:9/none"


def given(photos):
    from feedline.datasets import Dataset, DatasetDict
    from feedline.vision import datasets, transforms

    os.symlink(photos, "photos")
    write_cifar()
    reviews = Dataset.from_dict({"text": [f"review {n:03}" for n in range(80)], "label": [0, 1] * 40})
    reviews.to_csv("reviews.csv")
    reviews.to_parquet("data/train-0.parquet")
    x, labels = torch.rand(32, 3), torch.rand(32, 1)
    return {
        "dataset": torch.utils.data.TensorDataset(x, labels),
        "table": Dataset.from_dict({"x": x, "labels": labels}),
        "splits": DatasetDict(train=reviews),
        "photos": datasets.ImageFolder(
            "photos", transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
        ),
        "tokenizer": tokenizer,
        "tokenize": lambda row: {"input_ids": list(row["text"].encode())},
        "model": Model(3, 1),
    }


def run(page, names):
    from feedline import DataLoader

    text = page.read_text()
    names = names | {"__name__": "__main__"} | ({"module": lightning_module()} if "fit(module" in text else {})
    blocks = list(re.finditer(r"```python\n(.*?)```", text, re.DOTALL))
    with cluster([2]) if page.name == "scale.md" else contextlib.nullcontext():
        if page.name == "scale.md":
            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        for block in blocks:
            exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), names)
            if isinstance(loader := names.get("loader"), DataLoader):
                assert list(loader)
    return len(blocks)


with HubServer() as hub:
    os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN=hub.TOKEN, HF_HOME=os.path.abspath("hf"), HF_HUB_OFFLINE="0")
    os.environ.update(HF_HUB_DISABLE_XET="1", GLOO_SOCKET_IFNAME="lo")
    prelude = given(sys.argv[1])
    print(f"Ran {sum(run(Path(page), prelude) for page in sys.argv[2:])} blocks")
