"""Image datasets and deterministic transforms, changed as the loop runs, in torch's loader and in ours.

One side is all torch and torchvision. The other has our loader, and in some programs our datasets or transforms too.

The deliberate differences:
- A tensor that is resized or made grey may be one level in 255 off, and floats may differ in their last bit.
- Our own `ImageFolder` turns photos upright and scales 16 bits, so it is given neither.
- A batch of a `ConcatDataset` is made part by part, so no program with one depends on the order of its samples' calls.
- Our workers may be threads, which see `data` edited in place. So no program with workers does that within an epoch.
"""

import contextlib
import copy
import functools
import pathlib
import random
import tempfile
import time
import warnings
from unittest import mock

import numpy as np
import torch
import torchvision
from helpers import photo
from PIL import Image, ImageFile, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

import feedline.data
from feedline.vision import datasets as our_datasets
from feedline.vision import transforms as our_transforms

their_datasets = torchvision.datasets
MODES = {
    "jpg": ["RGB", "RGB", "L", "CMYK"],
    "png": ["RGB", "L", "P", "RGBA", "LA", "1", "I;16"],
    "webp": ["RGB", "RGBA"],
    "bmp": ["RGB", "L", "P", "1"],
    "tif": ["RGB", "L", "I;16", "I", "F", "CMYK"],
    "ppm": ["RGB", "L", "I;16"],
}
SIDES = range(5, 15)


def _picture(mode, number):
    image = photo(12 + number % 7, 20 - number % 5, number)
    if mode in ("I;16", "I", "F"):
        values = np.asarray(image.convert("L")).astype({"I;16": "u2", "I": "i4", "F": "f4"}[mode])
        return Image.fromarray(values * 3 + (0.5 if mode == "F" else 0))
    if mode in ("RGBA", "LA"):
        image.putalpha(image.getchannel(0))
    return image.convert(mode)


@functools.cache
def _folder():
    """The folder, and the names of its files by kind. `wide` and `turned` ones are those that our own classes mend."""
    folder, kinds = tempfile.TemporaryDirectory(), {"plain": [], "wide": [], "turned": [], "cut": []}
    root, number = pathlib.Path(folder.name), 0
    for name in ("ant", "bee", "cow"):
        (root / name).mkdir()
    for extension, modes in MODES.items():
        for mode in modes:
            for orientation in (1, 2 + number % 7) if extension in ("jpg", "png", "webp", "tif") else (1,):
                number += 1
                exif = Image.Exif()
                exif[0x112] = orientation
                options = {"exif": exif} if orientation > 1 else {}
                options |= {"progressive": True} if extension == "jpg" and number in (3, 4) else {}
                options |= {"transparency": 1} if extension == "png" and mode in ("P", "L") and orientation == 1 else {}
                path = root / ("ant", "bee", "cow")[number % 3] / f"{number:02}.{extension}"
                _picture(mode, number).save(path, **options)
                kind = "wide" if mode in ("I;16", "I", "F") else "turned" if orientation > 1 else "plain"
                kinds[kind].append(path.name)
    for extension in ("jpg", "png"):
        photo(40, 40).save(path := root / "ant" / f"cut.{extension}")
        path.write_bytes(path.read_bytes()[:-300])
        kinds["cut"].append(path.name)
    time.sleep(0.03)  # A file is not cached in the moment after it is written.
    return folder, kinds


class Counting:
    """A transform and a target transform that share a count of the images since the last label."""

    def __init__(self):
        self.seen = 0

    def __call__(self, image):
        self.seen += 1
        return image

    def label(self, label):
        seen, self.seen = self.seen, 0
        return label, seen


class Wrapper:
    def __init__(self, dataset):
        self.dataset = dataset

    def __getattr__(self, name):
        if name == "__getitems__" and isinstance(self.dataset, torch.utils.data.Subset):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return *self.dataset[index], index


class Program:
    """Both sides make the same draws, so they build the same program from other classes."""

    def __init__(self, seed, ours, scratch):
        self.rng = rng = random.Random(seed)
        self.ours, self.scratch, self.lines = ours, pathlib.Path(scratch), []
        self.undo = contextlib.ExitStack()
        self.library_name = rng.choice(["v1", "v1", "v2", "v2", "feedline"])
        self.t = {"v1": v1, "v2": v2, "feedline": our_transforms if ours else v1}[self.library_name]
        self.own_dataset = rng.random() < 0.25
        self.workers = 2 if rng.random() < 0.04 else 0
        self.concatenates = rng.random() < 0.3
        self.levels = 0  # How far the pixels may be off.
        self.steps = []  # The transforms whose settings may be changed.
        self.rare = []  # And those that a change could make random.
        self.gives_tensors = False
        self.note(f"{self.library_name} transforms, own dataset: {self.own_dataset}, workers: {self.workers}")

    def note(self, line):
        self.lines.append(str(line))

    def geometry(self, on_tensors):
        rng, t = self.rng, self.t
        side, pair = rng.choice(SIDES), (rng.choice(SIDES), rng.choice(SIDES))
        method = t.InterpolationMode(
            "bilinear" if on_tensors else rng.choice(["bilinear", "bicubic", "nearest", "box"])
        )
        padding, fill = rng.choice([1, (2, 1), (0, 1, 2, 3), [1]]), rng.choice([0, 0, 1, 99])
        if rng.random() < 0.15:
            return self.rare_step(on_tensors)
        kind = rng.choice(["side", "pair", "pair", "most", "centre", "pad", "pad", "flip", "grey", "jitter", "crop"])
        self.levels += on_tensors and kind in ("side", "pair", "most", "grey", "crop")
        if kind == "jitter" and not on_tensors:
            return t.ColorJitter(**{rng.choice(["brightness", "contrast", "saturation"]): (1.5, 1.5)})
        return {
            "side": lambda: t.Resize(side, method),
            "pair": lambda: t.Resize(pair, method),
            "most": lambda: t.Resize(side, method, max_size=side + 2),
            "centre": lambda: t.CenterCrop(pair),
            "pad": lambda: t.Pad(padding, fill, rng.choice(["constant", "edge", "reflect", "symmetric"])),
            "grey": lambda: (v2 if on_tensors and self.library_name == "feedline" else t).Grayscale(rng.choice([1, 3])),
            "crop": lambda: t.Compose([t.Resize(pair, method), t.RandomCrop((pair[0] + 2, pair[1] + 2), 1)]),
        }.get(kind, lambda: rng.choice([t.RandomHorizontalFlip, t.RandomVerticalFlip])(rng.choice([0, 1])))()

    def rare_step(self, on_tensors):
        """torchvision's own on both sides, with settings that the kernels might take for others."""
        rng = self.rng
        t, side = rng.choice([v1, v2]), rng.choice(SIDES)
        steps = [
            lambda: t.Pad(rng.choice([-1, (1, -1), 0])),
            lambda: t.Pad(1, rng.choice([(1, 2, 3), 300, -1, 0.5, 2.0])),
            lambda: t.Resize([side], t.InterpolationMode(rng.choice(["nearest", "nearest-exact"]))),
            lambda: t.CenterCrop(rng.choice([side, 21, 22])),
            lambda: t.Compose([t.CenterCrop(side), t.RandomCrop(side, pad_if_needed=True)]),
            lambda: t.Compose([t.CenterCrop(side), t.RandomResizedCrop(side, (1, 1), (1, 1))]),
            rng.choice([v2.RGB, v2.Identity, v2.ToPureTensor]),
        ]
        if on_tensors:
            self.levels += 1
            steps += [lambda: t.RandomErasing(0), lambda: t.Resize((side, side), antialias=False)]
        else:
            steps += [lambda: t.Pad(20, padding_mode=rng.choice(["reflect", "symmetric"]))]
            steps += [lambda: t.ColorJitter(hue=(0.2, 0.2)), lambda: t.Resize((side, 9), rng.choice([0, 1, 2, 3, 5]))]
        self.rare.append(rng.choice(steps)())
        return self.rare[-1]

    def made(self, step):
        if step not in self.rare:
            self.steps.append(step)
        return step

    def users_step(self, on_tensors):
        """Something that no kernel knows, or a known transform that has been changed so that it is not."""
        rng, t = self.rng, self.t
        kind = rng.choice(["lambda", "exif", "subclass", "hook", "instance", "stock", "meddling"])
        self.note(f"a step of the user's: {kind}")
        if kind == "exif" and not on_tensors and not self.own_dataset:
            return ImageOps.exif_transpose
        if kind == "subclass":
            methods = {"forward": lambda step, image: v2.functional.vflip(t.CenterCrop.forward(step, image))}
            return type("CenterCrop", (t.CenterCrop,), methods)(6)
        if kind == "hook":
            step = rng.choice([t.CenterCrop(7), v2.Compose([v2.CenterCrop(7)])])
            step.register_forward_hook(lambda module, inputs, image: v2.functional.hflip(image))
            return step
        if kind == "instance":
            step = t.CenterCrop(7)
            step.forward = v2.functional.vflip
            return step
        if kind == "stock":
            return v2.RandomRotation((90, 90))
        if kind == "meddling" and not self.workers and not self.concatenates:
            return self.meddle
        return t.Lambda(v2.functional.hflip)

    def meddle(self, image):
        """Turn over the flips of the chain, as a step that chooses the settings of others does."""
        for step in self.steps:
            if hasattr(step, "p"):
                step.p = 1 - step.p
        return image

    def transform(self):
        rng, t = self.rng, self.t
        on_tensors, steps = self.gives_tensors, []

        def add_some(most):
            for _ in range(rng.randint(0, most)):
                steps.append(
                    self.users_step(on_tensors) if rng.random() < 0.2 else self.made(self.geometry(on_tensors))
                )

        add_some(3)
        if rng.random() < 0.7:
            self.levels += on_tensors
            steps.append(self.made(t.Resize((rng.choice(SIDES), rng.choice(SIDES)))))
        ending = rng.choice(["none", "bytes", "floats", "floats", "floats"])
        if ending != "none":
            if not on_tensors and ending == "floats" and rng.random() < 0.6:
                steps.append(t.ToTensor())
            else:
                steps += [] if on_tensors else [v2.ToImage() if t is v2 and rng.random() < 0.7 else t.PILToTensor()]
                steps += [v2.ToDtype(torch.float32, scale=True)] * (ending == "floats")
            on_tensors = True
            add_some(rng.random() < 0.3)
            if ending == "floats" and rng.random() < 0.6:
                steps.append(self.made(t.Normalize(rng.choice([list, tuple, torch.tensor, np.array])([0.4]), [0.5])))
        self.note(steps)
        if len(steps) < 2 and (not steps or rng.random() < 0.5):
            return steps[0] if steps else None
        if t is v2 and all(isinstance(step, torch.nn.Module) for step in steps) and rng.random() < 0.2:
            return torch.nn.Sequential(*steps)
        return t.Compose([t.Compose(steps[:1]), *steps[1:]] if rng.random() < 0.2 else steps)

    def subclass(self, base):
        kind = self.rng.choice(["none"] * 5 + ["empty", "getitem", "len", "property"])
        self.note(f"{base.__name__}, subclass: {kind}")
        members = {
            "getitem": {"__getitem__": lambda dataset, index: base.__getitem__(dataset, index)[::-1]},
            "len": {"__len__": lambda dataset: base.__len__(dataset) - 1},
            "property": {"target_transform": property(lambda _: lambda label: label + 5, lambda *_: None)},
        }
        return base if kind == "none" else type("Subclass", (base,), members.get(kind, {}))

    def folder(self):
        rng, (folder, kinds) = self.rng, _folder()
        names = kinds["plain"] + ([] if self.own_dataset else kinds["wide"] + kinds["turned"])
        loaders = ["default"] * 4 + ["user's"] + ([] if self.own_dataset else ["pil", "decode", "decode upright"])
        loader_name = rng.choice(loaders)
        self.gives_tensors = loader_name.startswith("decode")
        if self.gives_tensors:
            names = [name for name in names if name.endswith(("jpg", "png", "webp"))]
        chosen = rng.sample(names, rng.randint(3, 7))
        if rng.random() < 0.08 and not self.gives_tensors:
            chosen.append(rng.choice(kinds["cut"]))
            self.undo.enter_context(mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", True))
        self.note(f"loader: {loader_name}, files: {sorted(chosen)}")
        options = {"is_valid_file": lambda path: path.endswith(tuple(chosen)), "allow_empty": True}
        if loader_name != "default":
            options["loader"] = {
                "pil": their_datasets.folder.pil_loader,
                "user's": lambda path: their_datasets.folder.pil_loader(path).convert("L"),
                "decode": functools.partial(torchvision.io.decode_image, mode="RGB"),
                "decode upright": functools.partial(
                    torchvision.io.decode_image, mode="RGB", apply_exif_orientation=True
                ),
            }[loader_name]
        base = our_datasets.ImageFolder if self.own_dataset and self.ours else their_datasets.ImageFolder
        if loader_name != "default" and rng.random() < 0.3 and not self.own_dataset:
            base = their_datasets.DatasetFolder
        dataset = self.subclass(base)(folder.name, **options)
        form = rng.choice(["tuples"] * 4 + ["lists", "paths", "floats", "names", "tensors"])
        self.note(f"samples as {form}")
        if form != "tuples":
            label_of = {"floats": float, "names": str, "tensors": torch.tensor}.get(form, int)
            path_of, pair = pathlib.Path if form == "paths" else str, list if form == "lists" else tuple
            dataset.samples = [pair((path_of(path), label_of(label))) for path, label in dataset.samples]
        if rng.random() < 0.08:
            photo(14, 14).save(path := self.scratch / "changing.png")
            time.sleep(0.025 * self.ours)
            dataset.samples.insert(0, (str(path), dataset.samples[0][1]))
        return dataset

    def array(self):
        rng, name = self.rng, self.rng.choice(["MNIST", "FashionMNIST", "CIFAR10", "CIFAR100"])
        dataset = object.__new__(
            self.subclass(getattr(our_datasets if self.own_dataset and self.ours else their_datasets, name))
        )
        count, numbers = rng.randint(3, 8), np.random.default_rng(rng.randrange(99))
        data = numbers.integers(0, 256, (count, 11, 13) if "MNIST" in name else (count, 12, 10, 3), np.uint8)
        dataset.data = torch.from_numpy(data) if "MNIST" in name else data
        dataset.targets = rng.choice([list, np.array, torch.tensor])(numbers.integers(0, 9, count).tolist())
        dataset.target_transform = None
        return dataset

    def dataset(self):
        rng, data = self.rng, feedline.data if self.ours else torch.utils.data
        self.base = dataset = self.folder() if rng.random() < 0.7 else self.array()
        dataset.transform = self.transform()
        kind = rng.choice(["none"] * 5 + ["plain", "paired"])
        self.note(f"target transform: {kind}")
        if kind == "plain":
            dataset.target_transform = lambda label: [label, label]
        elif kind == "paired":
            counting = Counting()
            dataset.transform = self.t.Compose([*[dataset.transform] * (dataset.transform is not None), counting])
            dataset.target_transform = counting.label
        for _ in range(rng.choice([0, 0, 1, 1, 2])):
            kind, library = (
                rng.choice(["subset", "concat" if self.concatenates else "subset", "wrapper"]),
                rng.choice([data, torch.utils.data]),
            )
            self.note(kind)
            if kind == "subset":
                dataset = library.Subset(dataset, rng.choices(range(len(dataset)), k=rng.randint(2, 6)))
            else:
                dataset = library.ConcatDataset([dataset, dataset]) if kind == "concat" else Wrapper(dataset)
        return dataset

    def change_step(self):
        rng, step = self.rng, self.rng.choice(self.steps)
        if hasattr(step, "mean"):
            if isinstance(step.mean, tuple) or rng.random() < 0.3:
                step.mean = rng.choice([list, torch.tensor])([0.1])
            else:
                step.mean[0] = 0.25
        elif hasattr(step, "padding_mode"):
            name, value = rng.choice([("fill", 99), ("padding", [2, 2, 1, 1]), ("padding_mode", "edge")])
            setattr(step, name, value)
        elif hasattr(step, "size") and len(np.atleast_1d(step.size)) == 2 and hasattr(step, "interpolation"):
            if isinstance(step.size, list) and rng.random() < 0.5:
                step.size[0] = rng.choice(SIDES)
            else:
                step.size = [rng.choice(SIDES), rng.choice(SIDES)]
        elif hasattr(step, "size"):
            step.size = [rng.choice(SIDES)] * len(np.atleast_1d(step.size))
        elif hasattr(step, "p"):
            step.p = 1 - step.p
        self.note(step)

    def change_files(self, kind):
        rng, dataset = self.rng, self.base
        samples = dataset.samples
        if kind == "order":
            dataset.samples = samples[::-1]
        elif kind == "sample":
            samples[rng.randrange(len(samples))] = rng.choice(samples)
        elif kind == "label" and isinstance(samples[-1], list):
            samples[-1][1] += 3
        elif kind == "content" and (self.scratch / "changing.png").exists():
            photo(14, 14, rng.randrange(99)).save(self.scratch / "changing.png")
        elif kind == "loader" and not self.gives_tensors:
            dataset.loader = lambda path: ImageOps.invert(their_datasets.folder.pil_loader(path))
        elif kind == "global" and not self.own_dataset:
            load = their_datasets.folder.pil_loader
            patched = functools.wraps(load)(lambda path: ImageOps.mirror(load(path)))
            self.undo.enter_context(mock.patch.object(their_datasets.folder, "pil_loader", patched))
        elif kind == "global" or kind == "label":
            self.undo.enter_context(mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", False))

    def change_array(self, kind):
        dataset = self.base
        if kind == "order":
            dataset.data = dataset.data[list(range(len(dataset.data)))[::-1]]
        elif kind == "content":
            dataset.data[self.rng.randrange(len(dataset.data))] //= 2
        elif kind == "label":
            dataset.targets[self.rng.randrange(len(dataset.targets))] = 11
        elif kind == "sample":
            dataset.targets = [int(label) + 1 for label in dataset.targets]

    def patch_class(self, owner, name, change):
        old = getattr(owner, name)
        self.undo.enter_context(mock.patch.object(owner, name, functools.wraps(old)(lambda *args: change(old(*args)))))

    def change(self, within_epoch):
        rng, dataset = self.rng, self.base
        kinds = ["step"] * 4 + ["transform", "append", "target", "order", "sample", "label", "loader"]
        if not (within_epoch and self.workers):  # Threads share what a forked process has a copy of.
            kinds += ["content", "content", "global", "step class", "dataset class", "dtype"]
        self.note(f"change {(kind := rng.choice(kinds))}, within the epoch: {within_epoch}")
        if kind == "step" and self.steps:
            self.change_step()
        elif kind == "transform":
            dataset.transform = self.transform()
        elif kind == "append" and hasattr(dataset.transform, "transforms"):
            dataset.transform.transforms.insert(0, self.made(self.geometry(self.gives_tensors)))
        elif kind == "target":
            dataset.target_transform = lambda label: {"label": label}
        elif kind == "step class":
            self.patch_class(self.t.Resize, "forward", v2.functional.hflip)
        elif kind == "dataset class" and not self.own_dataset:
            owner = next(owner for owner in type(dataset).__mro__ if "__getitem__" in vars(owner))
            self.patch_class(owner, "__getitem__", lambda sample: (*sample, 1))
        elif kind == "dtype" and not self.gives_tensors:
            self.undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
        else:
            (self.change_files if hasattr(dataset, "samples") else self.change_array)(kind)

    def run(self):
        """The batches, with the type of the error that ends them, if there is one."""
        rng, results = self.rng, []
        with self.undo:
            dataset = self.dataset()
            options = {"batch_size": rng.choice([1, 2, 3, 4, None]), "shuffle": rng.random() < 0.5}
            options["collate_fn"] = rng.choice([None, list]) if options["batch_size"] else None
            extras = rng.choice([{}, {}, {}, {"cache": False}, {"cache": 3000}])
            self.note(options | extras)
            options |= {"num_workers": self.workers, "generator": torch.Generator().manual_seed(0)}
            in_torchs_loader = self.own_dataset and rng.random() < 0.2
            if self.ours and not in_torchs_loader:
                loader = feedline.data.DataLoader(dataset, **options, **extras)
            else:
                loader = torch.utils.data.DataLoader(dataset, **options)
            for _ in range(rng.randint(2, 3)):
                batches = iter(loader)
                while True:
                    try:
                        results.append(copy.deepcopy(next(batches)))  # A label may be a view of `targets`.
                    except StopIteration:
                        break
                    except Exception as error:
                        return [*results, error]
                    if rng.random() < 0.15:
                        self.change(within_epoch=True)
                if rng.random() < 0.6:
                    self.change(within_epoch=False)
        return results


def compare(ours, theirs, levels):
    if isinstance(theirs, Exception) or isinstance(ours, Exception):
        assert isinstance(theirs, Exception) and isinstance(ours, Exception), f"{ours!r} against {theirs!r}"
        return
    assert type(ours) is type(theirs), f"{type(ours)} against {type(theirs)}"
    if isinstance(theirs, Image.Image):
        assert (ours.mode, ours.size, ours.tobytes()) == (theirs.mode, theirs.size, theirs.tobytes())
    elif isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{ours.shape} against {theirs.shape}"
        level = 0 if theirs.ndim < 3 else 2 / 255 if theirs.is_floating_point() else 1  # `Normalize` doubles it.
        gap = np.abs(ours.double().numpy() - theirs.double().numpy()).max()
        assert gap <= levels * level + 1e-6, f"the values differ by {gap}"
    elif isinstance(theirs, dict):
        compare(list(ours.items()), list(theirs.items()), levels)
    elif isinstance(theirs, list | tuple):
        for one, other in zip(ours, theirs, strict=False):
            compare(one, other, levels)
        assert len(ours) == len(theirs)
    else:
        assert ours == theirs, f"{ours!r} against {theirs!r}"


def check(seed):
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as scratch:
        reference = Program(seed, False, scratch)
        expected = reference.run()
        try:
            compare(Program(seed, True, scratch).run(), expected, reference.levels)
        except AssertionError as error:
            raise AssertionError("\n".join([f"Image program {seed}: {error}", *reference.lines])) from None
