"""Read a transform into plain values.

Our transforms and torchvision's, v1 and v2, keep their settings under the same names, so one reader serves all three.
The readers' annotations name our classes, and stand for torchvision's as well. Only these exact classes are read, since
a subclass may do anything. The same goes for a transform with a hook or a patched method. All those are called.
"""

from __future__ import annotations

import functools
import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image

from feedline.core.indexed import is_unpatched
from feedline.core.keys import draw_seed
from feedline.core.torch_private import has_hooks
from feedline.kernels import ops
from feedline.kernels.ops import Records

if TYPE_CHECKING:
    from feedline.imaging import transforms as ours

Transform = Callable[..., object]
OUR_CLASSES: set[type] = set()  # `transforms` adds its classes, since it imports this module and not the other way.

# Steps that change how pixels are written out. They never reach a kernel as steps, and their numbers are negative.
TO_BYTES = -1  # `method` says what from.
TO_FLOATS = -2  # `args` holds the divisor.
NORMALIZE = -3  # `fill` holds the means, and `noise` the standard deviations.
TO_RGB = -4
WRAP = -5  # As torchvision's `tv_tensors.Image`.
UNWRAP = -6
FROM_PIL, FROM_TENSOR = 0, 1
NEVER_WIDENS_TENSORS = 1  # A method of `ops.GREY`.

RANDOM = frozenset({ops.RANDOM_CROP, ops.RESIZED_CROP, ops.HFLIP, ops.VFLIP, ops.JITTER, ops.ERASE})

FILTERS = {
    "nearest": ops.NEAREST,
    "nearest-exact": ops.NEAREST,
    "lanczos": ops.LANCZOS,
    "bilinear": ops.BILINEAR,
    "bicubic": ops.BICUBIC,
    "box": ops.BOX,
    "hamming": ops.HAMMING,
}
PADDINGS = {"constant": ops.CONSTANT, "edge": ops.EDGE, "reflect": ops.REFLECT, "symmetric": ops.SYMMETRIC}
# It is 1 if Pillow rounds a blend, as it does from 13.1 on, and 0 if it cuts off the fraction.
_BLENDS_ROUND = Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 1), 0.75).tobytes()[0]
_METHODS = ("__call__", "forward", "get_params", "make_params", "transform", "_get_params", "_transform")


class Operation(NamedTuple):
    """One step of a transform, before any draw. `ops.StepRecord` is the same in the form that the kernels read."""

    op: int
    height: int = 0
    width: int = 0
    method: int = 0
    args: tuple[float, ...] = ()
    fill: tuple[float, ...] = (0.0,)
    noise: tuple[float, ...] = (0.0,)
    antialias: bool = True


Steps = tuple[Operation, ...]


def as_records(steps: Sequence[Operation]) -> Records:
    """The steps as the kernels read them. The salt of each is its number."""
    records = np.zeros(len(steps), ops.STEP)
    for number, step in enumerate(steps):
        args = step.args + (0,) * (8 - len(step.args))
        fill, noise = (step.fill * 3)[:3], (step.noise * 3)[:3]
        records[number] = step.op, number, step.height, step.width, step.method, args, fill, noise
    return records


def random_steps(steps: Sequence[Operation]) -> list[int]:
    """The numbers of the steps that draw."""
    return [number for number, step in enumerate(steps) if step.op in RANDOM]


def with_fresh_draws(records: Records, random: list[int]) -> Records:
    """`records` salted from torch's generator, one draw for each of the `random` steps, in order.

    So under one seed a chain draws the same whether or not it is fused, and an image and its mask get one crop.
    """
    if not random:
        return records
    salted = np.frombuffer(bytearray(records.tobytes()), ops.STEP)  # NumPy would copy them field by field.
    for number in random:
        salted["salt"][number] = draw_seed()
    return salted


def floats(value: ArrayLike | None) -> tuple[float, ...]:
    """A setting that is one number or several, as a tuple. None stands for 0."""
    if isinstance(value, tuple | list):
        return tuple(map(float, value))
    if isinstance(value, int | float):
        return (float(value),)
    return (0.0,) if value is None else tuple(np.atleast_1d(np.asarray(value, float)).tolist())


def borders(padding: ArrayLike | None) -> tuple[float, ...]:
    """Left, top, right and bottom, from one, two or four numbers."""
    values = floats(padding)
    if len(values) not in (1, 2, 4):
        raise ValueError(f"padding must be a number, or 1, 2 or 4 of them, not {padding!r}")
    return (values * 4)[:4]


def _filter(transform: ours.Resize | ours.RandomResizedCrop) -> int:
    mode: Any = getattr(transform.interpolation, "value", transform.interpolation)
    if isinstance(mode, str):
        return FILTERS[mode]
    return range(ops.HAMMING + 1)[mode]  # Pillow's number. Anything else raises.


def _resize(t: Any) -> Steps:
    single = t.size is None or isinstance(t.size, numbers.Integral)  # With None, v2 goes by max_size alone.
    size = (t.size or 0,) if single else tuple(t.size)
    if t.max_size is not None and (len(size) == 2 or t.max_size <= size[0]):
        raise ValueError(f"max_size={t.max_size} needs a size that is one smaller number, not {t.size}")
    if len(size) == 2:
        return (Operation(ops.RESIZE, size[0], size[1], _filter(t), antialias=bool(t.antialias)),)
    return (Operation(ops.RESIZE, 0, 0, _filter(t), (size[0], t.max_size or 0), antialias=bool(t.antialias)),)


def _fill(t: ours.Pad | ours.RandomCrop) -> tuple[float, ...]:
    """v2 pads with `_fill`, which it has made from `fill` once and for all."""
    fills = vars(t).get("_fill", {"others": t.fill})
    if list(fills) != ["others"]:
        raise ValueError("There is a fill for each type of input")
    return floats(fills["others"])


def _ratio(t: ours.RandomResizedCrop | ours.RandomErasing) -> tuple[float, ...]:
    """v2 draws from `_log_ratio`, which it has made from `ratio` once and for all."""
    ratio = floats(t.ratio)
    if "_log_ratio" in vars(t):
        for value, logarithm in zip(ratio, vars(t)["_log_ratio"].tolist(), strict=True):
            if not math.isclose(value, math.exp(logarithm), rel_tol=1e-5):
                raise ValueError("The ratio has been changed since the transform was made")
    return ratio


def _pad(t: ours.Pad | ours.RandomCrop, padding: ArrayLike | None) -> Steps:
    return (Operation(ops.PAD, 0, 0, PADDINGS[t.padding_mode], borders(padding), _fill(t)),)


def _random_crop(t: ours.RandomCrop) -> Steps:
    height, width = t.size
    if t.pad_if_needed:
        crop = Operation(ops.RANDOM_CROP, height, width, PADDINGS[t.padding_mode], (1,), _fill(t))
    else:  # It never pads. A CONSTANT would have a fill, and keep the step from fusing after a Normalize.
        crop = Operation(ops.RANDOM_CROP, height, width, ops.EDGE, (0,))
    if t.padding is None:
        return (crop,)
    v2 = sys.modules.get("torchvision.transforms.v2")
    if v2 is not None and isinstance(t, v2.Transform):  # It keeps left, right, top, bottom.
        return (*_pad(t, [vars(t)["padding"][side] for side in (0, 2, 1, 3)]), crop)
    return (*_pad(t, t.padding), crop)


def _resized_crop(t: ours.RandomResizedCrop) -> Steps:
    args = floats(t.scale) + _ratio(t)
    return (Operation(ops.RESIZED_CROP, t.size[0], t.size[1], _filter(t), args, antialias=bool(t.antialias)),)


def _grey(t: ours.Grayscale) -> Steps:
    """torchvision's first version leaves a tensor of one channel as it is, even if three are asked for."""
    v1 = sys.modules.get("torchvision.transforms.transforms")
    is_v1 = v1 is not None and type(t) is v1.Grayscale
    return (Operation(ops.GREY, method=NEVER_WIDENS_TENSORS if is_v1 else 0, args=(t.num_output_channels,)),)


def _jitter(t: ours.ColorJitter) -> Steps:
    ranges = (*(t.brightness or (1, 1)), *(t.contrast or (1, 1)), *(t.saturation or (1, 1)), *(t.hue or (0, 0)))
    return (Operation(ops.JITTER, method=_BLENDS_ROUND, args=ranges),)


def _erase(t: ours.RandomErasing) -> Steps:
    args = (*floats(t.scale), *_ratio(t), t.p)
    if t.value is None or isinstance(t.value, str):
        return (Operation(ops.ERASE, args=args, noise=(1.0,)),)
    return (Operation(ops.ERASE, args=args, fill=floats(t.value)),)


def _to_floats(dtype: torch.dtype, scale: bool) -> Steps | None:
    if dtype is torch.uint8:
        return (Operation(TO_BYTES, method=FROM_TENSOR),)
    if dtype is torch.float32:
        return (Operation(TO_FLOATS, args=(255 if scale else 1,)),)
    return None


def _to_tensor(t: ours.ToTensor) -> Steps | None:
    conversion = _to_floats(torch.get_default_dtype(), scale=True)
    return None if conversion is None else (Operation(TO_BYTES, method=FROM_PIL), *conversion)


_READERS: dict[str, Callable[[Any], Steps | None]] = {
    "Resize": _resize,
    "CenterCrop": lambda t: (Operation(ops.CENTER_CROP, t.size[0], t.size[1]),),
    "RandomCrop": _random_crop,
    "RandomResizedCrop": _resized_crop,
    "RandomHorizontalFlip": lambda t: (Operation(ops.HFLIP, args=(t.p,)),),
    "RandomVerticalFlip": lambda t: (Operation(ops.VFLIP, args=(t.p,)),),
    "Pad": lambda t: _pad(t, t.padding),
    "Grayscale": _grey,
    "ColorJitter": _jitter,
    "RandomErasing": _erase,
    "Normalize": lambda t: (Operation(NORMALIZE, fill=floats(t.mean), noise=floats(t.std)),),
    "PILToTensor": lambda t: (Operation(TO_BYTES, method=FROM_PIL),),
    "ToTensor": _to_tensor,
    "ConvertImageDtype": lambda t: _to_floats(t.dtype, scale=True),
    "ToDtype": lambda t: _to_floats(t.dtype, t.scale),
    "ToImage": lambda t: (Operation(WRAP),),
    "ToPureTensor": lambda t: (Operation(UNWRAP),),
    "RGB": lambda t: (Operation(TO_RGB),),
    "Identity": lambda t: (),
}


def _known_name(kind: type) -> str | None:
    """The name of one of our transforms or of torchvision's, and None for any other class.

    torchvision's are told by where they were defined. Looking them up would not do, since programs assign classes of
    their own to names such as `torchvision.transforms.Resize`.
    """
    return kind.__qualname__ if kind in OUR_CLASSES or kind.__module__.startswith("torchvision.transforms.") else None


@functools.lru_cache(maxsize=256)
def _class_is_unpatched(kind: type, methods: tuple[object, ...]) -> bool:
    """`methods` is in the key of the cache, so that a later patch is noticed."""
    names = [n for n, method in zip(_METHODS, methods, strict=True) if method is not getattr(torch.nn.Module, n, None)]
    # v2 borrows v1's `get_params`, and never calls it.
    if hasattr(kind, "make_params") or hasattr(kind, "_get_params"):
        names = [name for name in names if name != "get_params"]
    return all(is_unpatched(kind, name) for name in names)


def _runs_as_written(transform: object) -> bool:
    """Whether it does just what the source of its class says."""
    if isinstance(transform, torch.nn.Module) and has_hooks(transform):
        return False
    kind: type = type(transform)
    methods = tuple(getattr(kind, name, None) for name in _METHODS)
    return vars(transform).keys().isdisjoint(_METHODS) and _class_is_unpatched(kind, methods)


def runs_no_user_code(transform: object) -> bool:
    """Whether it is one of our transforms or torchvision's, known or not, and holds no other."""
    if _known_name(type(transform)) is None or not _runs_as_written(transform):
        return False
    return not (hasattr(transform, "transforms") or any(map(callable, vars(transform).values())))


def read_as(name: str, transform: object) -> Steps:
    """The steps of one of our transforms, or of a subclass that has not overridden it."""
    return _READERS[name](transform) or ()


def read(transform: object) -> Steps | None:
    """The steps of a transform, or None if it has to be called."""
    reader = _READERS.get(_known_name(type(transform)) or "")
    if reader is None or not _runs_as_written(transform):
        return None
    try:
        return reader(transform)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        return None  # A setting that we do not cover, such as a fill for each type. The call will do or explain it.


def parts_of(transform: object) -> list[Transform] | None:
    """The transforms that this one applies in turn, if that is all it does."""
    if type(transform) is torch.nn.Sequential:
        return list(transform) if _runs_as_written(transform) else None
    if _known_name(type(transform)) == "Compose" and _runs_as_written(transform):
        parts = getattr(transform, "transforms", None)
        return list(parts) if isinstance(parts, list | tuple | torch.nn.ModuleList) else None
    return None


def flatten(transform: Transform | None) -> list[Transform]:
    """The transforms of a chain, however it is nested."""
    if transform is None:
        return []
    parts = parts_of(transform)
    return [transform] if parts is None else [inner for part in parts for inner in flatten(part)]


def wrap(tensor: torch.Tensor) -> torch.Tensor:
    """Mark a tensor as torchvision's `ToImage` does. Only a chain with that step gets here, so it is imported."""
    return tensor.as_subclass(sys.modules["torchvision.tv_tensors"].Image)
