"""The transforms, with torchvision's names, arguments and attributes. They hold settings; `steps` reads them."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from feedline.core.batch import Array
from feedline.core.indexed import is_unpatched
from feedline.imaging import unfused
from feedline.imaging.chain import Chain
from feedline.imaging.renderer import load_kernels
from feedline.imaging.steps import OUR_CLASSES, PADDINGS, Operation, Steps, borders, floats, read_as
from feedline.imaging.unfused import Picture
from feedline.kernels import ops

Size = int | Sequence[int]
Fill = float | Sequence[float]
_FEW_PIXELS = 128 * 128


class InterpolationMode(enum.Enum):
    """The filter of a resize. torchvision's modes, their names and Pillow's numbers are accepted too."""

    NEAREST = "nearest"
    LANCZOS = "lanczos"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    NEAREST_EXACT = "nearest-exact"


def _interpolation(mode: enum.Enum | str | int) -> InterpolationMode:
    """From ours, torchvision's, a name or Pillow's number, which is the position in the list above."""
    if type(mode) is InterpolationMode:
        return mode
    if isinstance(mode, int) and 0 <= mode <= ops.HAMMING:
        return list(InterpolationMode)[mode]
    return InterpolationMode(getattr(mode, "value", mode))


def _pair(size: Size) -> tuple[int, int]:
    sides = [int(side) for side in floats(size)]
    if len(sides) not in (1, 2) or min(sides) <= 0:
        raise ValueError(f"size must be a positive number, or a height and a width, not {size!r}")
    return sides[0], sides[-1]


def _span(name: str, values: Sequence[float], least: float, most: float = math.inf) -> Sequence[float]:
    if len(values) != 2 or not least <= values[0] <= values[1] <= most:
        raise ValueError(f"{name} must be a range (low, high) between {least:.3g} and {most}, not {values!r}")
    return values


def _padding(padding: Size | None) -> Size | None:
    borders(padding)  # Raises for one that is malformed.
    return padding


def _padding_mode(mode: str) -> str:
    if mode not in PADDINGS:
        raise ValueError(f"padding_mode must be one of {', '.join(PADDINGS)}, not {mode!r}")
    return mode


class Compose:
    """Apply transforms in turn. Runs of known ones go through one kernel, in a loader and on a single image alike.

    >>> Compose([RandomResizedCrop(224), RandomHorizontalFlip(), ToTensor()])(Image.new("RGB", (640, 480))).shape
    torch.Size([3, 224, 224])
    """

    __slots__ = ("__dict__", "__weakref__", "_chain")  # The last reading is no setting, and is never copied or pickled.
    _chain: Chain

    def __init__(self, transforms: Sequence[Callable[..., object]]) -> None:
        self.transforms = transforms
        load_kernels()

    def __call__(self, img: object) -> Any:
        chain, given = getattr(self, "_chain", None), tuple(self.transforms)
        same = chain is not None and len(given) == len(chain.given) and all(map(operator.is_, given, chain.given))
        if chain is None or not (same and chain.is_current()):
            chain = self._chain = Chain(*given)
        return chain.run(img)

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    def __repr__(self) -> str:
        return "".join(["Compose(", *(f"\n    {transform}" for transform in self.transforms), "\n)"])


class _Transform(torch.nn.Module):
    def extra_repr(self) -> str:
        settings = {name: value for name, value in vars(self).items() if name[0] != "_" and name != "training"}
        return ", ".join(f"{name}={getattr(value, 'value', value)}" for name, value in settings.items())


class _Moving(_Transform):
    """A transform that resolves to moves."""

    _name: ClassVar[str]  # That of our class, which a user's subclass inherits and is read as.
    _own_params: ClassVar[bool] = False  # Whether a user's subclass overrides `get_params`.

    def __init_subclass__(cls) -> None:
        if _Moving in cls.__bases__:  # This class is private, so those are ours.
            cls._name = cls.__name__
        elif "get_params" in vars(cls):
            cls._own_params = True

    def __init__(self) -> None:
        super().__init__()
        load_kernels()

    def forward(self, img: Picture) -> Picture:
        settings = vars(self)
        mode = _interpolation(settings["interpolation"]).value if "interpolation" in settings else ""
        own_params = self._own_params or "get_params" in settings or not is_unpatched(type(self), "get_params")
        steps = self._steps_from_params(img) if own_params else read_as(self._name, self)
        return unfused.apply(steps, img, mode, settings.get("inplace", False))

    def _steps_from_params(self, img: Image.Image | torch.Tensor) -> Steps:
        raise NotImplementedError(
            f"{type(self).__name__} overrides get_params, which feedline's {self._name} does not call. "
            "Override forward too, or subclass torchvision's."
        )


class Resize(_Moving):
    """Resize to `(height, width)`, or so that the shorter side is `size` and the longer at most `max_size`."""

    def __init__(
        self,
        size: Size,
        interpolation: enum.Enum | str | int = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        _pair(size)  # Only to check it: one number does not mean a square here.
        self.size = size
        self.interpolation = _interpolation(interpolation)
        self.max_size = max_size
        self.antialias = antialias
        read_as(self._name, self)  # Raises if max_size does not go with size.


class CenterCrop(_Moving):
    """Crop the middle. An image that is too small is padded with black first."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = _pair(size)


class RandomCrop(_Moving):
    """Pad, then crop at a random place."""

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__()
        self.size = _pair(size)
        self.padding = _padding(padding)
        self.pad_if_needed = pad_if_needed
        self.fill = fill
        self.padding_mode = _padding_mode(padding_mode)

    @staticmethod
    def get_params(img: Image.Image | torch.Tensor, output_size: Sequence[int]) -> unfused.Box:
        """Top, left, height and width of a random crop."""
        return unfused.draw_box(Operation(ops.RANDOM_CROP, *_pair(output_size)), img)


class RandomResizedCrop(_Moving):
    """Crop a random share (`scale`) of the area at a random aspect `ratio`, and resize it to `size`."""

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: enum.Enum | str | int = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        self.size = _pair(size)
        self.scale = _span("scale", scale, 0)
        self.ratio = _span("ratio", ratio, 1e-9)
        self.interpolation = _interpolation(interpolation)
        self.antialias = antialias

    @staticmethod
    def get_params(img: Image.Image | torch.Tensor, scale: Sequence[float], ratio: Sequence[float]) -> unfused.Box:
        """Top, left, height and width of a random crop."""
        return unfused.draw_box(Operation(ops.RESIZED_CROP, 1, 1, args=floats(scale) + floats(ratio)), img)

    def _steps_from_params(self, img: Image.Image | torch.Tensor) -> Steps:
        top, left, height, width = self.get_params(img, self.scale, self.ratio)
        rows, columns = unfused.size_of(img)
        margins = floats((-left, -top, left + width - columns, top + height - rows))  # Negative padding crops.
        (step,) = read_as(self._name, self)
        return Operation(ops.PAD, 0, 0, ops.CONSTANT, margins), step._replace(op=ops.RESIZE, args=())


class RandomHorizontalFlip(_Moving):
    """Mirror left and right, with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = p


class RandomVerticalFlip(_Moving):
    """Mirror top and bottom, with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = p


class Pad(_Moving):
    """Pad by one number, by (left and right, top and bottom), or by (left, top, right, bottom)."""

    def __init__(self, padding: Size, fill: Fill = 0, padding_mode: str = "constant") -> None:
        super().__init__()
        self.padding = _padding(padding)
        self.fill = fill
        self.padding_mode = _padding_mode(padding_mode)


class Grayscale(_Moving):
    """Convert to grey, in one channel or in three equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        super().__init__()
        if num_output_channels not in (1, 3):
            raise ValueError(f"num_output_channels must be 1 or 3, not {num_output_channels!r}")
        self.num_output_channels = num_output_channels


class ColorJitter(_Moving):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Each is a range, or a number `x` for the range 1 ± x (for hue, 0 ± x).
    """

    def __init__(self, brightness: Fill = 0, contrast: Fill = 0, saturation: Fill = 0, hue: Fill = 0) -> None:
        super().__init__()
        self.brightness = self._range("brightness", brightness, 1, 0, math.inf)
        self.contrast = self._range("contrast", contrast, 1, 0, math.inf)
        self.saturation = self._range("saturation", saturation, 1, 0, math.inf)
        self.hue = self._range("hue", hue, 0, -0.5, 0.5)

    @staticmethod
    def _range(name: str, value: Fill, neutral: float, least: float, most: float) -> tuple[float, ...] | None:
        if isinstance(value, int | float | np.number):
            value = max(neutral - value, least), neutral + value
        span = floats(_span(name, value, least, most))
        return None if span == (neutral, neutral) else span

    @staticmethod
    def get_params(*ranges: Sequence[float] | None) -> tuple[Any, ...]:
        """The order of the four adjustments, then an amount from each range."""
        return torch.randperm(4), *(span and float(torch.empty(()).uniform_(*span)) for span in ranges)


class RandomErasing(_Moving):
    """With probability `p`, fill a random box of a tensor with `value`, or with normal noise if it is "random"."""

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Fill | str = 0,
        inplace: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p must be between 0 and 1, not {p!r}")
        if isinstance(value, str) and value != "random":
            raise ValueError(f'value must be one number, one for each channel, or "random", not {value!r}')
        self.p = p
        self.scale = _span("scale", scale, 0, 1)
        self.ratio = _span("ratio", ratio, 1e-9)
        self.value = value
        self.inplace = inplace


def _channels_first(array: NDArray[np.generic]) -> torch.Tensor:
    if array.ndim not in (2, 3):
        raise ValueError(f"Expected an array of shape (height, width) or (height, width, channels), not {array.shape}")
    planes = array[None] if array.ndim == 2 else array.transpose(2, 0, 1)
    return torch.from_numpy(np.array(planes, array.dtype.newbyteorder("="), order="C"))


def _as_tensor(pic: Image.Image | NDArray[np.generic]) -> torch.Tensor:
    """Pillow takes colours apart many times faster than NumPy does: by rows in one call, or by planes in three."""
    if not (isinstance(pic, Image.Image) and pic.mode == "RGB"):
        return _channels_first(np.asarray(pic))
    width, height = pic.size
    if width * height < _FEW_PIXELS:
        rows = np.frombuffer(pic.tobytes("raw", "RGB;L"), np.uint8).reshape(height, 3, width)
        return torch.from_numpy(rows.swapaxes(0, 1).copy())
    planes = np.empty((3, height * width), np.uint8)
    for plane, band in zip(planes, "RGB", strict=True):
        plane[:] = np.frombuffer(pic.tobytes("raw", band), np.uint8)
    return torch.from_numpy(planes.reshape(3, height, width))


class PILToTensor(_Transform):
    """A PIL image as a tensor of shape (channels, height, width), with its values unchanged."""

    def forward(self, pic: Image.Image) -> torch.Tensor:
        if not isinstance(pic, Image.Image):
            raise TypeError(f"PILToTensor takes a PIL image, not {type(pic).__name__}")
        return _as_tensor(np.asarray(pic.convert("L")) > 0 if pic.mode == "1" else pic)


class ToTensor(_Transform):
    """A PIL image or a (height, width, channels) array as a tensor with the channels first.

    Images of 8 or 16 bits, and uint8 arrays, are scaled to floats from 0 to 1. Other types keep their values.
    """

    def forward(self, pic: Image.Image | NDArray[np.generic]) -> torch.Tensor:
        if not isinstance(pic, Image.Image | np.ndarray):
            raise TypeError(f"ToTensor takes a PIL image or a NumPy array, not {type(pic).__name__}")
        mode = pic.mode if isinstance(pic, Image.Image) else ""
        tensor = _as_tensor((np.asarray(pic) != 0) * np.uint8(255) if mode == "1" else pic)
        if mode.startswith("I;16"):
            white = 65535
        elif tensor.dtype is torch.uint8:
            white = 255
        else:
            return tensor
        return tensor.to(torch.get_default_dtype()).div_(white)


class Normalize(_Transform):
    """`(tensor - mean) / std`, by channel."""

    def __init__(self, mean: Fill | Array, std: Fill | Array, inplace: bool = False) -> None:
        super().__init__()
        if not torch.as_tensor(std).all():
            raise ValueError(f"std must not be zero, but it is {std!r}")
        self.mean, self.std, self.inplace = mean, std, inplace

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            found = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise TypeError(f"Normalize takes a float tensor, not {found}: put it after ToTensor")
        mean, std = (torch.as_tensor(v, dtype=tensor.dtype, device=tensor.device) for v in (self.mean, self.std))
        mean, std = (value.view(-1, 1, 1) if value.ndim == 1 else value for value in (mean, std))
        if tensor.ndim < 3 or any(value.ndim == 3 and len(value) not in (1, tensor.shape[-3]) for value in (mean, std)):
            raise ValueError(f"Cannot normalize a tensor of shape {tuple(tensor.shape)} with the mean {self.mean}")
        return (tensor.sub_(mean) if self.inplace else tensor - mean).div_(std)


class Lambda:
    """Call a function on the image."""

    def __init__(self, lambd: Callable[..., object]) -> None:
        if not callable(lambd):
            raise TypeError(f"Lambda takes a function, not {type(lambd).__name__}")
        self.lambd = lambd

    def __call__(self, img: object) -> Any:
        return self.lambd(img)

    def __repr__(self) -> str:
        return "Lambda()"


OUR_CLASSES.update(_Moving.__subclasses__(), [Compose, PILToTensor, ToTensor, Normalize, Lambda])
