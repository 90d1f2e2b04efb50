"""Stream text, tokenise it, pack it, and train on several processes. Stop it at any time, and it goes on from there.

torchrun --standalone --nproc-per-node=2 examples/stream_and_resume.py "corpus/*.txt" checkpoints
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from feedline import DataLoader, load_dataset
from feedline.datasets.distributed import split_dataset_by_node

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", help="a pattern of text files, local or at a URL")
parser.add_argument("checkpoints", type=Path)
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 256)))
optimizer = torch.optim.Adam(model.parameters(), 0.01)


def tokenise(row):
    return {"ids": list(row["text"].encode() + b"\n")}


stream = load_dataset("text", data_files=args.files, split="train", streaming=True).shuffle(seed=0)
stream = split_dataset_by_node(stream, rank, world).map(tokenise).pack(65).with_format("torch")
# Packing leaves the ranks with different counts, so they end each epoch together.
loader = DataLoader(stream, batch_size=8, num_workers=1, drop_last=True, seed=0, stop_together=True)

path, step = args.checkpoints / "last.pt", 0
if path.exists():
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    loader.load_state_dict(saved["loaders"][rank])
    step = saved["step"]


def save():
    """One file with every rank's position, which appears whole or not at all."""
    loaders = [None] * world
    dist.all_gather_object(loaders, loader.state_dict())
    if rank == 0:
        args.checkpoints.mkdir(parents=True, exist_ok=True)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loaders": loaders, "step": step}
        torch.save(state, partial := path.with_suffix(".partial"))
        partial.replace(path)


while step < args.steps:
    before = step
    for batch in loader:
        loss = nn.functional.cross_entropy(model(batch["ids"][:, :-1]).transpose(1, 2), batch["ids"][:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % 100 == 0 or step == args.steps:
            save()
            if rank == 0:
                print(f"step {step}, epoch {loader.epoch}, loss {loss.item():.6f}")
        if step == args.steps:
            break
    if step == before:
        raise SystemExit("There is too little text for one batch on every process.")
dist.destroy_process_group()
