"""Image datasets. A sample is `(image, label)`."""

from feedline.vision.datasets.cifar import CIFAR10, CIFAR100
from feedline.vision.datasets.folder import IMG_EXTENSIONS, ImageFolder
from feedline.vision.datasets.listed import ImageCSV
from feedline.vision.datasets.mnist import MNIST, FashionMNIST

__all__ = ["CIFAR10", "CIFAR100", "IMG_EXTENSIONS", "MNIST", "FashionMNIST", "ImageCSV", "ImageFolder"]
