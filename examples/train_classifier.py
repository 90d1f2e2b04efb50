"""Train a small network on a folder of images, then print its accuracy and the loading speed.

FOLDER holds one folder of images for each class, or `train` and `test` (or `val`) folders that each do.
Without it, the script draws some shapes to train on.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn
from tqdm import tqdm

from feedline.data import DataLoader, random_split
from feedline.vision import transforms
from feedline.vision.datasets import ImageFolder


def draw_shapes(root):
    rng = random.Random(0)
    for name, corners in (("triangle", 3), ("square", 4), ("circle", 40)):
        (root / name).mkdir()
        for number in range(1000):
            image = Image.new("RGB", (48, 48), tuple(rng.randrange(80) for _ in range(3)))
            outline = rng.uniform(20, 28), rng.uniform(20, 28), rng.uniform(12, 18)
            colour = tuple(rng.randrange(150, 256) for _ in range(3))
            ImageDraw.Draw(image).regular_polygon(outline, corners, rng.uniform(0, 360), colour)
            image.save(root / name / f"{number}.png")
    return root


def load(folder):
    """The training set, the test set and the class names."""
    finish = [transforms.ToTensor(), transforms.Normalize([0.5], [0.5])]
    augment = transforms.Compose([transforms.Resize(32), transforms.RandomCrop(28), *finish])
    plain = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(28), *finish])
    train = ImageFolder(folder / "train" if (folder / "train").is_dir() else folder, augment)
    for name in ("test", "val"):
        if (folder / "train").is_dir() and (folder / name).is_dir():
            return train, ImageFolder(folder / name, plain, classes=train.classes), train.classes
    most, held_out = random_split(train, [0.8, 0.2])
    return most, held_out.with_transform(plain), train.classes


def network(classes):
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU()]

    layers = nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64), nn.Flatten(), nn.Linear(64 * 9, classes))
    return layers.to(memory_format=torch.channels_last)


def main(folder, epochs, device):
    torch.manual_seed(0)
    train, test, classes = load(folder)
    workers = min(os.cpu_count() or 1, 8)
    loader = DataLoader(train, batch_size=64, shuffle=True, num_workers=workers, device=device)
    epochs = epochs or min(max(2, 400 // len(loader)), 20)

    model = network(len(classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=epochs * len(loader))
    with tqdm(total=epochs * len(loader), desc="training", unit="batch") as bar:
        for _ in range(epochs):
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update()

    model.eval()
    with torch.no_grad():
        batches = DataLoader(test, 256, num_workers=workers, device=device)
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in batches)
    print(f"Test accuracy: {right / len(test):.2%} of {len(test):,} images in {len(classes)} classes")

    uncached = DataLoader(train, batch_size=64, shuffle=True, num_workers=workers, device=device, cache=False)
    for source, timed in (("files", uncached), ("cache", loader)):
        start = time.perf_counter()
        count = sum(len(labels) for _, labels in timed)
        print(f"Loading from the {source}: {count / (time.perf_counter() - start):,.0f} images/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER")
    parser.add_argument("--epochs", type=int, help="default: enough for about 400 steps, and at least 2")
    parser.add_argument("--device", default="cpu", help="such as cuda; default: cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            main(args.folder or draw_shapes(Path(scratch)), args.epochs, args.device)
        except (OSError, RuntimeError, ValueError) as error:
            raise SystemExit(f"error: {error}") from None
