"""Images under a transform, as an indexed source: from the cache or their store, straight to the batch buffer."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from PIL import Image, ImageFile

from feedline.core.batch import Batch, Indices, Rows
from feedline.core.errors import locate
from feedline.core.indexed import Planning, SlowPath, Traits, in_range
from feedline.core.keys import RandomKey
from feedline.imaging import device
from feedline.imaging.chain import Chain, stack_unnormalized
from feedline.imaging.program import Kind, Program, fuse
from feedline.imaging.renderer import Renderer, load_kernels
from feedline.imaging.steps import Operation, Transform, flatten, read
from feedline.kernels import jpeg, ops, png
from feedline.kernels.cache import look_up, reserve

_PIECE = 16  # Images rendered at once for a step that is called one by one, if their size is known.


def names(transforms: Iterable[Transform]) -> str:
    """The transforms as `explain` lists them."""
    return ", ".join(getattr(step, "__name__", type(step).__name__) for step in transforms)


def _pillow_settings() -> tuple[object, ...]:
    """Those that decide whether a file is read at all."""
    return ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS


def fuses_whole(transform: Transform | None) -> bool:
    """Whether the kernel can run all of this transform on an RGB image."""
    transforms = flatten(transform)
    return fuse(tuple(map(read, transforms)), "pil", 3).length == len(transforms)


class Transformed(ABC):
    """Images under a transform. Its leading steps are fused into a `program`, and the `rest` are called as written.

    The first transform is given a `kind` of image with `channels` channels. A subclass says where the pixels are.
    """

    origin: str  # How the pixels are got, for `explain`.

    def __init__(self, transform: Transform | None, kind: Kind, channels: int, planning: Planning) -> None:
        self.destination = planning.destination
        self.chain = Chain(transform)
        planning.watch(self.chain.is_current)
        # A source may hold colour where grey is wanted, so the program starts from RGB and has one transform more.
        opening = (Operation(ops.GREY, args=(1,)),) if channels == 1 else ()
        self.opening = fuse((opening,), kind, 3)
        self.program = fuse((opening, *self.chain.steps), kind, 3)
        self.done = self.program.length - 1  # How many of the transforms are fused.
        self.fused = names(self.chain.transforms[: self.done])
        self.rest = self.chain.transforms[self.done :]  # These are called image by image.
        load_kernels()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def identity(self) -> list[object]: ...

    @abstractmethod
    def _name(self, index: int) -> str:
        """The words that tell, in an error message, which image this is."""

    @abstractmethod
    def _render(self, renderer: Renderer, indices: Indices) -> None:
        """Give the pixels of these images to the renderer."""

    def _device_take(self) -> Callable[[Indices, RandomKey], Batch] | None:
        """What renders a batch on the device, if that can be done."""
        return None

    @property
    def _normalizes_on_device(self) -> bool:
        erases = any(step.op == ops.ERASE for step in self.program.steps)  # It writes values that are not bytes.
        return self.destination is not None and self.program.kind == "floats" and not erases

    def _notes(self) -> list[str]:
        notes = [f"images, fused: {', '.join(filter(None, [self.origin, self.fused]))}"]
        if self.rest:
            notes.append(f"image by image: {names(self.rest)}")
        elif self.destination is not None:
            sent = "sent as bytes to" if self._normalizes_on_device else "sent as they are to"
            notes.append(f"images are {'rendered on' if self._device_take() else sent} {self.destination.device}")
        return notes

    def traits(self) -> Traits:
        advice = "is not fused, and runs image by image. Use a step that is fused, or put it after those that are."
        user_code = (SlowPath(f"the transform {names(self.rest[:1])}", advice),) if self.rest else ()
        return Traits(tuple(self._notes()), user_code, sample_bytes=1 << 20, draws=bool(self.program.random))

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        indices = in_range(indices, len(self))
        return self._take_singly(indices, key) if self.rest else self._take_fused(self.program, indices, key)

    def one_by_one(self, indices: Indices, key: RandomKey) -> Iterator[object]:
        """The samples of `take`. The steps that are called as written see an image only when it is asked for."""
        return self._samples(in_range(indices, len(self)), key, None)

    def _take_fused(self, program: Program, indices: Indices, key: RandomKey) -> Batch:
        """The images after `program`, which is this source's own or its `opening`."""
        if self.destination is not None and not self.rest:
            if (there := self._device_take()) is not None:
                return there(indices, key)
            if self._normalizes_on_device and program.size:
                pixels = self._rendered(device.as_bytes(program), indices, key).out
                return device.UnnormalizedBatch(pixels, program.normalization)
        return self._rendered(program, indices, key).finish()

    def _namer(self, indices: Indices) -> Callable[[int], str]:
        """`_name`, by an image's number in the batch."""
        return lambda number: self._name(int(indices[number]))

    def _rendered(self, program: Program, indices: Indices, key: RandomKey) -> Renderer:
        renderer = Renderer(program, key, self._namer(indices))
        self._render(renderer, indices)
        return renderer

    def _run(self, chain: Chain, index: int, image: object, start: int, stop: int | None) -> object:
        try:
            return chain.run(image, start, stop)
        except Exception as error:
            raise locate(error, self._name(index))

    def _samples(self, indices: Indices, key: RandomKey, stop: int | None) -> Iterator[object]:
        """Each image after the first `stop` transforms."""
        piece = _PIECE if self.program.size else 1  # Whole photos are too large to hold a batch of.
        rendered: list[object] = []
        for number, index in enumerate(indices.tolist()):
            if not self.chain.is_current():  # User code has changed a transform since the last image.
                one, rendered = slice(number, number + 1), []
                (image,) = self._take_fused(self.opening, indices[one], key.select(one)).rows()
                yield self._run(Chain(*self.chain.given), index, image, 0, stop)
                continue
            if not rendered:
                part = slice(number, number + piece)
                rendered = self._take_fused(self.program, indices[part], key.select(part)).rows()
            yield self._run(self.chain, index, rendered.pop(0), self.done, stop)

    def _steps_on_host(self) -> int | None:
        """How many transforms run here, or None for all. Last ones that only make floats are left to a device."""
        steps, end = self.chain.steps, len(self.chain.steps)
        if self.destination is not None and self.chain.is_current():
            while end > self.done and (last := steps[end - 1]) and all(step.op < 0 for step in last):
                end -= 1
        return None if end == len(steps) else end

    def _take_singly(self, indices: Indices, key: RandomKey) -> Batch:
        end = self._steps_on_host()
        samples = list(self._samples(indices, key, end))
        if end is None:
            return Rows(samples)
        if (stacked := stack_unnormalized(samples, self.chain.steps[end:])) is not None:
            return device.UnnormalizedBatch(*stacked)
        pairs = zip(indices.tolist(), samples, strict=True)
        return Rows([self._run(self.chain, index, sample, end, None) for index, sample in pairs])


class Images(Transformed):
    """Encoded images, which are kept in the loader's cache once they are decoded.

    `content` must compare equal for the same images, which then keep their place in the cache from one epoch to the
    next. With None, nothing is cached.
    """

    origin = "decode"

    def __init__(
        self, transform: Transform | None, planning: Planning, content: object, kind: Kind = "pil", channels: int = 3
    ) -> None:
        super().__init__(transform, kind, channels, planning)
        settings = _pillow_settings()
        planning.watch(lambda: _pillow_settings() == settings)
        content = None if content is None else (content, settings)
        self.arena = planning.arena
        self.table = 0  # The offset of these images' table in the arena, or 0 if they are not cached.
        if self.arena is not None and content is not None:
            cached = content, self.program.steps[: self.program.fixed]
            self.table = planning.keep(cached, self._reserve_table, cached=True)
        self._device = self._plan_device(planning, content)

    def _plan_device(self, planning: Planning, content: object) -> device.DeviceImages | None:
        """None unless the device can cache these images or decode them."""
        there, program = self.destination, self.program
        if there is None or not (there.budget or there.share) or self.rest:
            return None
        cache = None
        if there.budget and content is not None and device.can_render(program, program.fixed):
            cached = content, program.steps[: program.fixed], program.channels
            cache = planning.device_cache(cached, lambda: device.DeviceCache(there, len(self)))
        images = device.DeviceImages(weakref.proxy(self), there, cache)  # A cycle would hold the device's memory.
        return images if cache is not None or images.decodes else None

    def _notes(self) -> list[str]:
        return [*super()._notes(), *filter(None, [jpeg.fallback(), png.fallback()])]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_device": None}

    def _device_take(self) -> Callable[[Indices, RandomKey], Batch] | None:
        return self._device.take if self._device and self.destination and self.destination.works_there else None

    @abstractmethod
    def _stamps(self, indices: Indices) -> Indices:
        """For each image a number that changes when it does. 0 keeps it out of the cache."""

    @abstractmethod
    def _read(self, renderer: Renderer, indices: Indices, start: int, stop: int) -> None:
        """Render the images `indices[start:stop]`."""

    def _reserve_table(self) -> int:
        assert self.arena is not None
        self.arena.open()
        return reserve(self.arena.room, 8 * len(self))

    def _render(self, renderer: Renderer, indices: Indices) -> None:
        # The cache holds images after the fixed steps, so it cannot serve a program that lacks them.
        if not self.table or renderer.program.steps[: self.program.fixed] != self.program.steps[: self.program.fixed]:
            self._read(renderer, indices, 0, len(indices))
            return
        assert self.arena is not None
        misses = look_up(self.arena.address, self.table, indices, self._stamps(indices), renderer.views)
        if not misses:
            renderer.render(0, len(indices))
            return
        # Where each run of misses starts and stops. This comes first, since rendering clears the addresses of the hits.
        edges = np.flatnonzero(np.diff(renderer.views["address"] == 0, prepend=False, append=False))
        renderer.render(0, len(indices))
        if not self.arena.full:
            renderer.keep_in(self.arena.room, self.program.fixed)
        for start, stop in edges.reshape(-1, 2).tolist():
            self._read(renderer, indices, start, stop)
