"""Image datasets and transforms, in place of torchvision's."""

from feedline.core.errors import missing_extra

try:
    from feedline.vision import datasets, transforms
    from feedline.vision.sheets import show
except ModuleNotFoundError as error:
    raise missing_extra("vision", error) from error

__all__ = ["datasets", "show", "transforms"]
