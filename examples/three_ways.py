"""Load the same labelled images in three ways: a class of your own, a folder, and a pipe.

python examples/three_ways.py FOLDER

FOLDER has train/CLASS/*.png, and a train.csv with the columns filepath and label, as github.com/rasbt/mnist-pngs does.
"""

import csv
import sys
import time
from pathlib import Path

from PIL import Image

from feedline.data import DataLoader, Dataset
from feedline.datapipes.iter import FileOpener
from feedline.vision import transforms
from feedline.vision.datasets import ImageFolder

AUGMENT = transforms.Compose(
    [transforms.Grayscale(), transforms.Resize(32), transforms.RandomCrop(28), transforms.ToTensor()]
)


def load(row, root):
    return AUGMENT(Image.open(root / row["filepath"])), int(row["label"])


class Listed(Dataset):
    def __init__(self, root):
        with open(root / "train.csv", newline="") as file:
            self.root, self.rows = root, list(csv.DictReader(file))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return load(self.rows[index], self.root)


def main(root):
    pipe = FileOpener([root / "train.csv"]).parse_csv_as_dict().shuffle(buffer_size=100_000).map(load, root=root)
    ways = {"own Dataset": Listed(root), "ImageFolder": ImageFolder(root / "train", AUGMENT), "pipe": pipe}
    for name, dataset in ways.items():
        began, count = time.perf_counter(), 0
        for images, labels in DataLoader(dataset, batch_size=32, shuffle=True, num_workers=2):  # noqa: B007
            count += len(labels)
        rate = count / (time.perf_counter() - began)
        print(f"{name:12} {count:,} images of shape {tuple(images.shape[1:])}, {rate:,.0f} a second")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
