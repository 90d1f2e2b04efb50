"""What is kept on a device stays within its budget, and is never served once it is out of date."""

import numpy as np
import torch

from feedline.core.destination import Destination
from feedline.imaging.device import DeviceCache, can_render
from feedline.imaging.program import fuse
from feedline.imaging.steps import read
from feedline.kernels import ops
from feedline.vision import transforms as t


def test_dropped_copies_give_their_room_back():
    destination, data = Destination(torch.device("cpu"), budget=100, works_there=True), np.zeros(60, np.uint8)
    for epoch in range(3):
        data[:] = epoch
        assert destination.copy_of(data).tolist() == [epoch] * 60
        assert destination.copy_of(data.copy()) is None
        destination.drop_copies()
    assert destination.used == 0


def test_an_image_whose_file_has_changed_is_a_miss():
    cache, indices, views = DeviceCache(Destination(torch.device("cpu"), 100), 2), np.arange(2), np.zeros(2, ops.VIEW)
    views["address"] = 1000, 2000
    cache.keep(indices, np.array([5, 7]), views, torch.zeros(10, dtype=torch.uint8))
    assert cache.look_up(indices, np.array([5, 9]))["address"].tolist() == [1000, 0]


def test_two_different_fills_are_left_to_the_cpu():
    def padded(fill):
        chain = [t.Resize((8, 8)), t.Pad(1, 10), t.Pad(1, fill), t.RandomCrop(9), t.PILToTensor()]
        return fuse(tuple(map(read, chain)), "pil", 3)

    assert can_render(padded(10), 0) and not can_render(padded(20), 0)
