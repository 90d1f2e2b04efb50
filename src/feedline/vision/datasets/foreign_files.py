"""Image files as torchvision's own loaders read them, which is without our rules for EXIF, 16 bits and the like.

The kernels take ordinary JPEGs and PNGs, on which all decoders agree. Any other file is decoded as that loader does.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
from collections import UserDict
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

import numpy as np
import torch
from PIL import Image

from feedline.core.batch import Batch, Indices, Rows
from feedline.core.indexed import Planning, is_defined_as
from feedline.core.keys import RandomKey
from feedline.imaging.files import ImageFiles, LoadedFiles, Paths
from feedline.imaging.program import Program
from feedline.imaging.renderer import Renderer
from feedline.imaging.steps import TO_BYTES, WRAP, Transform, runs_no_user_code
from feedline.kernels.decode import Pixels
from feedline.kernels.direct import direct_pixels
from feedline.vision.datasets.samples import Root

_Key = str | tuple[int, int]  # In the `info` of an image.
_EXIF_OPTION = "apply_exif_orientation"
_PNG_DEPTH = 24  # Its offset in the file.
_PNG_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")  # Chunks that may follow the pixels.


class _Info(UserDict[_Key, object]):
    """The `info` of the image that `pil_loader` gives for a file.

    User code may go by it, as `ImageOps.exif_transpose` does. Little does, and parsing a header takes longer than a
    small image's whole way through the kernels. So it is read when it is first looked at.
    """

    def __init__(self, path: Root) -> None:
        self._path = path

    @functools.cached_property
    def data(self) -> dict[_Key, object]:  # type: ignore[override]
        try:
            content = Path(os.fsdecode(self._path)).read_bytes()
            image = Image.open(io.BytesIO(content))
            late = image.format == "PNG" and any(chunk in content for chunk in _PNG_METADATA)
            return image.convert("RGB").info if late or "transparency" in image.info else image.info
        except OSError:  # The image has outlived its file.
            return {}

    def copy(self) -> Any:
        """Pillow calls this for each image that it makes from another."""
        return self.data.copy() if "data" in vars(self) else _Info(self._path)

    def __reduce__(self) -> tuple[type, tuple[dict[_Key, object]]]:
        return dict, (self.data,)


class PillowFiles(ImageFiles):
    """Files as torchvision's `pil_loader` reads them."""

    def __init__(self, paths: Paths, transform: Transform | None, planning: Planning) -> None:
        super().__init__(paths, transform, planning, exif=False)
        self._shows_images = self._user_code_sees_images()

    def _user_code_sees_images(self) -> bool:
        for transform, steps in zip(self.rest, self.chain.steps[self.done :], strict=True):
            if not runs_no_user_code(transform):
                return True
            if any(step.op in (TO_BYTES, WRAP) for step in steps or ()):
                return False
        return True

    @staticmethod
    def _decode(number: int, data: bytes) -> Pixels:
        image = Image.open(io.BytesIO(data))
        if (pixels := direct_pixels(image, data)) is not None:
            return pixels
        return np.asarray(image)[None] if image.mode == "L" else np.asarray(image.convert("RGB")).transpose(2, 0, 1)

    def _read(self, renderer: Renderer, indices: Indices, start: int, stop: int) -> None:
        renderer.decoder = self._decode
        super()._read(renderer, indices, start, stop)

    def _take_fused(self, program: Program, indices: Indices, key: RandomKey) -> Batch:
        batch = super()._take_fused(program, indices, key)
        if program.keeps_info and (self._shows_images or program is not self.program):
            for index, image in zip(indices.tolist(), batch.rows(), strict=True):
                image.info = _Info(self.paths[index])
        return batch


class _NotBytesError(Exception):
    """`decode_image` has given what no kernel takes: 16 bits, or the frames of a GIF."""


class TensorFiles(ImageFiles):
    """Files as torchvision's `decode_image` reads them, in RGB."""

    def __init__(
        self, paths: Paths, transform: Transform | None, planning: Planning, loader: functools.partial[torch.Tensor]
    ) -> None:
        super().__init__(paths, transform, planning, kind="bytes", exif=bool(loader.keywords.get(_EXIF_OPTION)))
        self._loader = loader

    def _decode(self, indices: Indices, number: int, data: bytes) -> Pixels:
        image = self._loader(self.paths[int(indices[number])])
        if image.dtype is not torch.uint8 or image.ndim != 3 or len(image) != 3:
            raise _NotBytesError
        return image.numpy()

    def _read(self, renderer: Renderer, indices: Indices, start: int, stop: int) -> None:
        renderer.decoder = functools.partial(self._decode, indices)
        super()._read(renderer, indices, start, stop)

    def _take_fused(self, program: Program, indices: Indices, key: RandomKey) -> Batch:
        with contextlib.suppress(_NotBytesError):
            return super()._take_fused(program, indices, key)
        stop = program.length - 1
        return Rows([self._run(self.chain, i, self._loader(self.paths[i]), 0, stop) for i in indices.tolist()])


def _is_stock(function: object, module: ModuleType, *names: str) -> bool:
    return any(is_defined_as(function, module.__name__, name) for name in names)


def _is_pil_loader(loader: object) -> bool:
    torchvision = sys.modules["torchvision"]
    folder = torchvision.datasets.folder
    if _is_stock(loader, folder, "default_loader") and torchvision.get_image_backend() == "PIL":
        loader = folder.pil_loader  # It is looked up for each image, so it may have been patched.
    return _is_stock(loader, folder, "pil_loader") and _is_stock(Image.open, Image, "open")


def _is_rgb_decoder(loader: object) -> TypeGuard[functools.partial[torch.Tensor]]:
    module = sys.modules["torchvision"].io.image
    if type(loader) is not functools.partial or not _is_stock(loader.func, module, "decode_image", "read_image"):
        return False
    rgb = loader.keywords.get("mode") in ("RGB", "rgb", module.ImageReadMode.RGB)
    return rgb and not loader.args and loader.keywords.keys() <= {"mode", _EXIF_OPTION}


def _has_16_bits(path: Root) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(_PNG_DEPTH + 1)
        return start.startswith(b"\x89PNG") and start[_PNG_DEPTH:] == b"\x10"
    return False


def plan_files(
    paths: Paths, transform: Transform | None, loader: Transform, planning: Planning
) -> ImageFiles | LoadedFiles:
    """`transform(loader(path))` for each path, by the kernels if the loader is one of torchvision's."""
    planning.watch_attributes(sys.modules["torchvision"].datasets.folder, "pil_loader")
    if _is_pil_loader(loader):
        return PillowFiles(paths, transform, planning)
    if _is_rgb_decoder(loader) and not _has_16_bits(paths[0]):
        return TensorFiles(paths, transform, planning, loader)
    return LoadedFiles(paths, transform, loader, planning)
