"""Generators that a dataset holds: those of augmentation libraries, and the user's own."""

import itertools
import multiprocessing
import os
import random
import signal

import albumentations
import monai.transforms
import numpy as np
import pytest
import torch
from differential import loader_parts as parts
from helpers import Made, assert_resumes_at_every_step, assert_same, flat

from feedline.data import DataLoader
from feedline.datasets import Dataset

GREY = np.full((2, 2, 1), 0.5, np.float32)


def by_albumentations(seed):
    chain = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1)], seed=seed)
    return lambda _: chain(image=GREY)["image"].item(0)


def by_monai(seed):
    chain = monai.transforms.Compose([monai.transforms.RandScaleIntensity(0.5, prob=1)])
    chain = chain if seed is None else chain.set_random_state(seed)
    return lambda _: chain(GREY)[0, 0, 0].item()


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("library", [by_albumentations, by_monai])
def test_a_librarys_draws_are_new_the_same_for_any_worker_count_and_resume(library, seed):
    def make(workers=0):
        return DataLoader(Made(32, library(seed)), 4, num_workers=workers, seed=0)

    inline, forked = make(), make(2)
    draws = flat(inline) + flat(inline)
    assert flat(forked) + flat(forked) == draws
    assert len(set(draws)) == 64
    assert_resumes_at_every_step(make, 10, cuts=[3, 9])
    assert "exact resume: yes" in inline.explain()


@pytest.mark.parametrize("library", [by_albumentations, by_monai])
def test_transforms_that_were_seeded_alike_stay_in_step(library):
    image, mask, other = library(1), library(1), library(2)
    for images, masks, others in DataLoader(Made(8, lambda n: (image(n), mask(n), other(n))), 4):
        assert images.tolist() == masks.tolist() != others.tolist()


@pytest.mark.parametrize("kind", ["iterable", "stream"])
def test_a_librarys_draws_are_covered_in_iterables_and_streams(kind):
    def make():
        draw = by_albumentations(None)
        if kind == "iterable":
            return DataLoader(parts.Generated(12, draw, "info"), 2, num_workers=2, seed=0)
        stream = Dataset.from_dict({"n": range(12)}).to_iterable_dataset().map(lambda row: {"n": draw(0)})
        return DataLoader(
            stream, 2, num_workers=2, seed=0, collate_fn=lambda rows: torch.tensor([r["n"] for r in rows])
        )

    assert len(set(flat(assert_resumes_at_every_step(make, 12, cuts=[3, 7])))) == 24


MODULES_GENERATOR = np.random.default_rng(0)


class FromTheModule(parts.Indexed):
    def __getitem__(self, index):
        return self.draw()

    def draw(self):
        return MODULES_GENERATOR.random()


class MadeLate(parts.Indexed):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(0)
        return self.generator.random()


class IgnoresItsIndex(parts.Indexed):
    def __init__(self, *args):
        super().__init__(*args)
        self.numbers = itertools.count()

    def __getitem__(self, index):
        return next(self.numbers)


def killing_workers(loader):
    for step, batch in enumerate(loader):
        yield batch
        for child in multiprocessing.active_children() if step == 3 else ():
            os.kill(child.pid, signal.SIGKILL)
            child.join()


@pytest.mark.parametrize("kind", [parts.OwnGenerator, FromTheModule])
def test_a_new_worker_goes_on_with_the_generator_of_the_one_that_was_killed(kind):
    loader = DataLoader(kind(4000, int), 2, num_workers=2)
    assert_same(list(killing_workers(loader)), list(loader))
    assert "exact resume: no" in loader.explain()
    assert "same for any worker count: no" in loader.explain()


@pytest.mark.parametrize("kind", [MadeLate, IgnoresItsIndex])
def test_where_it_cannot_that_is_an_error(kind):
    with pytest.raises(RuntimeError, match="a new worker would start over"):
        list(killing_workers(DataLoader(kind(4000, int), 2, num_workers=2)))


def test_an_error_does_not_start_a_workers_copy_over():
    class Both(parts.CountsCalls, parts.Failing):
        pass

    def calls(kind):
        batches, seen = iter(kind(Both(12, int), num_workers=2)), []
        for _ in range(12):
            try:
                seen.append(int(next(batches)[1]))
            except KeyError:
                seen.append(None)
        return seen

    assert calls(DataLoader) == calls(torch.utils.data.DataLoader)


def test_running_out_of_memory_is_no_bad_sample():
    def sample(index):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        next(iter(DataLoader(Made(4, sample), 2, on_error="skip", collate_fn=list)))
