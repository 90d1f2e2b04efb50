"""Loading onto a GPU beside torch's loader: alone, under a ResNet-18 training step, and how far the pixels differ.

python benchmarks/gpu.py FOLDER    # of JPEGs. It is copied until there are --at-least files.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import torch
import torchvision
from harness import CORES
from images import classic, lay_out, tensor_path

import feedline


def rate(batches, step):
    """Images a second, in the best of the epochs after the first."""
    rates = []
    for _ in range(3):
        began, count = time.perf_counter(), 0
        for images, labels in batches:
            done = step(images, labels)
            count += len(labels)
        done.flatten()[0].item()  # Waits for the device.
        rates.append(count / (time.perf_counter() - began))
    return max(rates[1:])


def training_step(device):
    model = torchvision.models.resnet18().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(images, labels):
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        with torch.autocast(device, torch.bfloat16):
            logits = model(images.contiguous(memory_format=torch.channels_last))
        loss = torch.nn.functional.cross_entropy(logits.float(), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def main(root, device, batch_size, cache_bytes):
    torch.backends.cudnn.benchmark = True
    shared = {"batch_size": batch_size, "shuffle": True, "drop_last": True, "num_workers": CORES}
    dataset, stock = classic("jpegs", root, feedline.vision), {"pin_memory": True, "persistent_workers": True, **shared}
    ways = {
        "from the files": {"cache": False},
        "from the files, 3/4 decoded on the GPU": {"cache": False, "device_decode": 0.75},
        "from the files, all decoded on the GPU": {"cache": False, "device_decode": True},
        "from the host's cache": {},
        "from the GPU's cache": {"cache": False, "device_cache": cache_bytes},
    }
    loaders = {
        "torch": lambda: torch.utils.data.DataLoader(classic("jpegs", root), **stock),
        "torch, v2 tensor path": lambda: torch.utils.data.DataLoader(tensor_path("jpegs", root), **stock),
    }
    for name, options in ways.items():
        loaders[f"feedline, {name}"] = lambda o=options: feedline.DataLoader(
            dataset, device=device, seed=0, **shared, **o
        )
    step = training_step(device)
    resident = [part.to(device) for part in next(iter(feedline.DataLoader(dataset, batch_size)))]
    ceiling = rate([resident] * (len(dataset) // batch_size), step)
    print(f"ResNet-18 with its data already on the device: {ceiling:,.0f} images/s\n")
    print("| | Alone | Training | Share of that | Levels from the CPU's pixels: mean, most |\n|---|--:|--:|--:|--:|")
    for name, make in loaders.items():
        loader, off = make(), ""
        alone, training = rate(loader, lambda images, _: images.to(device, non_blocking=True)), rate(loader, step)
        if name.startswith("feedline"):
            loader.set_epoch(0)
            pairs = itertools.islice(zip(loader, feedline.DataLoader(dataset, seed=0, **shared), strict=True), 4)
            levels = torch.cat([(ours[0].cpu() - plain[0]).abs() for ours, plain in pairs]) * 0.229 * 255
            off = f"{levels.mean():.3f}, {levels.max():.0f}"
        print(f"| {name} | {alone:,.0f} | {training:,.0f} | {training / ceiling:.0%} | {off} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--at-least", type=int, default=30_000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--cache-bytes", type=int, default=24 << 30)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(lay_out(args.folder, Path(scratch), args.at_least)[0], args.device, args.batch_size, args.cache_bytes)
