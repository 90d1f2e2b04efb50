"""Modules that are imported when they are first used.

torch takes over a second to import, and a table needs it only for tensors, streams and user code. So whatever
`import feedline.datasets` reaches takes torch from here.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard


class Deferred(ModuleType):
    """Stands for the module of this name. Unlike importlib's lazy loader, it is not put into `sys.modules`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # As when `inspect` or `doctest` looks through a module's members.
            raise AttributeError(name)
        value = vars(self)[name] = getattr(importlib.import_module(self.__name__), name)
        return value


if TYPE_CHECKING:
    import torch as torch
    from PIL import Image
else:
    torch = Deferred("torch")


def has_torch() -> bool:
    """Until torch is imported, no tensor, dtype or process group of its can exist."""
    return "torch" in sys.modules


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor. Asking does not import torch."""
    return has_torch() and isinstance(value, torch.Tensor)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class whose library need not be installed. Until that is imported, nothing is one."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_pil_image(value: object) -> TypeGuard[Image.Image]:
    """Pillow is optional, and no image of its can exist until it is imported."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))
