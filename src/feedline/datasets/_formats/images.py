"""Image columns, on the image kernels."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from PIL import Image as Pillow

from feedline.core.batch import ArrayBatch, Batch, Form, Indices, Rows
from feedline.core.errors import locate
from feedline.core.indexed import Planning
from feedline.core.keys import RandomKey
from feedline.core.memory.buffers import address_of
from feedline.datasets._formats.media import contents, describe_cell
from feedline.datasets._table.table import View
from feedline.datasets.features import Image
from feedline.imaging.files import render_files
from feedline.imaging.images import Images
from feedline.imaging.program import Program
from feedline.imaging.renderer import Renderer
from feedline.imaging.steps import NORMALIZE, TO_RGB, Operation, flatten, read
from feedline.kernels import files, ops
from feedline.kernels.decode import open_image, to_pixels
from feedline.storage.paths import PathList

_PLAIN_PNGS = {b"\x08\x00": 1, b"\x08\x02": 3}  # Channels, by bit depth and colour type.
_TRANSFORMS = ("feedline.imaging.transforms", "torchvision.transforms", "torchvision.transforms.v2")


def pil_image(array: ArrayLike) -> Pillow.Image:
    """From rows, columns and perhaps channels. Wide integers are narrowed if that loses nothing."""
    array = np.asarray(array)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype.kind in "iu" and array.dtype != np.uint16:
        for dtype in (np.uint8, np.uint16, np.int32):
            if (array.astype(dtype) == array).all():
                return Pillow.fromarray(array.astype(dtype))
    try:
        return Pillow.fromarray(array)
    except TypeError:
        raise TypeError(f"An array of shape {array.shape} and type {array.dtype} is not an image.") from None


def _render(renderer: Renderer, start: int, encoded: list[bytes]) -> None:
    data = np.frombuffer(b"".join(encoded) + b"\0", np.uint8)
    sizes = np.fromiter(map(len, encoded), np.int64, len(encoded))
    renderer.render_encoded(start, np.stack([address_of(data) + sizes.cumsum() - sizes, sizes], 1), exif=True)


def _open(data: bytes, mode: str | None) -> Pillow.Image:
    image = open_image(data, exif=True)
    if mode in ("L", "RGB") and image.mode.startswith("I"):  # Pillow would clip 16 bits.
        image = Pillow.fromarray(to_pixels(image)[0])
    return image if mode in (None, image.mode) else image.convert(mode)


def _planes(image: Pillow.Image) -> np.ndarray:
    array = np.asarray(image.convert("L")) > 0 if image.mode == "1" else np.asarray(image)
    return np.array(
        array[None] if array.ndim == 2 else array.transpose(2, 0, 1), array.dtype.newbyteorder("="), order="C"
    )


def _channels(data: bytes) -> int | None:
    """The most channels that the kernels would give for this file. None if they would change what it holds."""
    if data.startswith(b"\xff\xd8"):
        return 3
    return _PLAIN_PNGS.get(data[24:26]) if data.startswith(b"\x89PNG") else None


def _arrange(planes: np.ndarray, form: Form, channels_last: bool) -> np.ndarray:
    """NumPy's grey images have no channel axis, as in `datasets`."""
    if not channels_last:
        return planes
    if form == "numpy" and planes.shape[-3] == 1:
        return planes[..., 0, :, :]
    return np.ascontiguousarray(np.moveaxis(planes, -3, -1))


def _rows(each: Iterable[np.ndarray], form: Form, channels_last: bool) -> Batch:
    return Rows([ArrayBatch(_arrange(planes[None], form, channels_last), form).rows()[0] for planes in each])


def as_arrays(images: Iterable[Pillow.Image], form: Form, channels_last: bool) -> Batch:
    return _rows(map(_planes, images), form, channels_last)


def decode_images(array: pa.Array, feature: Image, form: Form, channels_last: bool, column: str) -> Batch:
    """PIL images, or arrays with the channels and type that each file has."""
    encoded, name = contents(array), functools.partial(describe_cell, array, column)
    channels = {{"L": 1, "RGB": 3}.get(feature.mode)} if feature.mode else set(map(_channels, encoded))
    if form == "python" or None in channels:
        images = []
        for number, data in enumerate(encoded):
            try:
                images.append(_open(data, feature.mode))
            except Exception as error:
                raise locate(error, name(number))
        return Rows(images) if form == "python" else as_arrays(images, form, channels_last)
    steps = (Operation(ops.GREY),) if feature.mode == "L" else ()
    renderer = Renderer(
        Program("bytes", max(filter(None, channels)), steps=steps), RandomKey(0, range(len(encoded))), name
    )
    _render(renderer, 0, encoded)
    planes = [renderer.program.channels] * len(encoded) if feature.mode else renderer.views["planes"].tolist()
    if not renderer.odd and len(set(planes)) == 1:
        return ArrayBatch(_arrange(np.ascontiguousarray(renderer.out[:, : planes[0]]), form, channels_last), form)
    each = [renderer.odd.get(number, row)[: planes[number]] for number, row in enumerate(renderer.out)]
    return _rows(each, form, channels_last)


def wants_stored_image(transform: Callable[..., object]) -> bool:
    """Whether a chain has a step of the user's, which may need a palette's indices or all 16 bits of a depth map.

    A chain that asks for RGB, or normalises three channels, is for photos whatever else is in it.
    """
    chain = flatten(transform)
    steps = [step for part in chain for step in read(part) or ()]
    needs_rgb = any(step.op == TO_RGB or (step.op == NORMALIZE and len(step.fill) == 3) for step in steps)
    return not needs_rgb and not all(map(_is_stock, chain))


def _is_stock(transform: Callable[..., object]) -> bool:
    """Whether it is one of our transforms or of torchvision's, and holds no function of the user's."""
    kind = type(transform)
    if not any(getattr(sys.modules.get(home), kind.__name__, None) is kind for home in _TRANSFORMS):
        return False
    return not hasattr(transform, "lambd") and all(map(_is_stock, getattr(transform, "transforms", ())))


class TableImages(Images):
    """An image column under a transform.

    As in an `ImageFolder`, that is given RGB, unless the feature's mode is "L".
    """

    def __init__(
        self, view: View, column: str, feature: Image, transform: Callable[..., object], planning: Planning
    ) -> None:
        self.view, self.column = view, column
        # The index is compared by its address, and is held so that no other can get that address.
        files = view.store, id(view.index), view.index
        super().__init__(transform, planning, files, channels=1 if feature.mode == "L" else 3)

    def __len__(self) -> int:
        return len(self.view.index)

    def identity(self) -> list[object]:
        return [len(self)]

    def _name(self, index: int) -> str:
        return describe_cell(self.view.take(np.array([index]))[0], self.column, 0, index)

    @functools.cached_property
    def _paths(self) -> PathList | None:
        """The paths, if every image is a file of its own, since the kernels can then read the files themselves."""
        chunks = self.view.store.chunks[0]
        if any(chunk.null_count or chunk.field("bytes").null_count < len(chunk) for chunk in chunks):
            return None
        return PathList(
            path or "" for array in self.view.store.take(self.view.index) for path in array.field("path").to_pylist()
        )

    @functools.cached_property
    def _embedded(self) -> bool:
        return not any(chunk.field("bytes").null_count for chunk in self.view.store.chunks[0])

    def _stamps(self, indices: Indices) -> Indices:
        if self._paths is not None:
            return files.stamp_files(self._paths.names, self._paths.starts, indices)
        return np.full(len(indices), int(self._embedded))

    def _read(self, renderer: Renderer, indices: Indices, start: int, stop: int) -> None:
        if self._paths is not None:
            render_files(renderer, self._paths, indices, start, stop, exif=True)
            return
        for array in self.view.take(indices[start:stop]):
            if array.null_count:
                raise ValueError(
                    f"The column {self.column!r} has a null, which is no image. Drop its row with `filter`."
                )
            _render(renderer, start, contents(array))
            start += len(array)
