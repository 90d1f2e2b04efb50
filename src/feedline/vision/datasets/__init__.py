"""Image datasets. A sample is `(image, label)`."""

from feedline.vision.datasets.folder import IMG_EXTENSIONS, ImageFolder
from feedline.vision.datasets.listed import ImageCSV

__all__ = ["IMG_EXTENSIONS", "ImageCSV", "ImageFolder"]
