"""Random generators that user code holds, as opposed to the three global ones."""

from __future__ import annotations

import contextlib
import io
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch

from feedline.core.keys import derive
from feedline.core.user_code.reachable import reachable

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator

# The classes of augmentation libraries that draw from generators of their own, and the attributes that hold those.
_LIBRARY_CLASSES = {
    ("albumentations", "BasicTransform"): ("random_generator", "py_random"),
    ("albumentations", "BaseCompose"): ("random_generator", "py_random"),
    ("monai.transforms", "Randomizable"): ("R",),
}


def state_of(generator: Generator) -> object:
    """Its state, in whatever form `set_state` needs for a generator of this kind."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32 if isinstance(generator, np.random.RandomState) else seed)


def _is_held(value: object) -> TypeGuard[Generator]:
    """Whether it is a generator that has a state, and is not a global one."""
    if not issubclass(type(value), Generator) or type(value) is random.SystemRandom:
        return False
    global_ones = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
    return not any(value is each for each in global_ones)


class LibraryGenerators:
    """The generators inside the transforms of albumentations and MONAI, which are seeded like the global ones.

    Generators that were in the same state get the same seed, since that is how users keep two transforms in step.
    """

    def __init__(self, *roots: object) -> None:
        classes = {
            kind: names
            for (module, name), names in _LIBRARY_CLASSES.items()
            if (kind := getattr(sys.modules.get(module), name, None)) is not None
        }
        found = (
            getattr(value, name, None)
            for value in (reachable(*roots) if classes else ())
            for kind, names in classes.items()
            if issubclass(type(value), kind)
            for name in names
        )
        self.generators = list({id(each): each for each in found if _is_held(each)}.values())
        numbers: dict[bytes, int] = {}
        self._numbers = [numbers.setdefault(pickle.dumps(state_of(each)), len(numbers)) for each in self.generators]

    @contextlib.contextmanager
    def seeded(self, *parts: int) -> Iterator[None]:
        """Inside `with`, the generators are seeded from these numbers. Afterwards they are as they were."""
        states = list(map(state_of, self.generators))
        try:
            for generator, number in zip(self.generators, self._numbers, strict=True):
                _seed(generator, derive(*parts, number))
            yield
        finally:
            for generator, state in zip(self.generators, states, strict=True):
                set_state(generator, state)


class HeldState:
    """The user's own generators and iterators. They are left as the user has seeded them, as in torch."""

    def __init__(self, *roots: object) -> None:
        objects, seeded = reachable(*roots), set(map(id, LibraryGenerators(*roots).generators))
        self.generators = [value for value in objects if _is_held(value) and id(value) not in seeded]
        iterators = (value for value in objects if issubclass(type(value), Iterator))
        self.has_iterator = any(not issubclass(type(value), io.IOBase) for value in iterators)

    def __bool__(self) -> bool:
        return bool(self.generators) or self.has_iterator

    def save(self) -> list[object] | None:
        """The generators' states. None if the code holds an iterator, whose place cannot be saved."""
        return None if self.has_iterator else list(map(state_of, self.generators))

    def restore(self, states: Sequence[object] | None) -> bool:
        """Put back the states that `save` gave, and say whether that was possible."""
        if states is None or len(states) != len(self.generators):
            return False
        for generator, state in zip(self.generators, states, strict=True):
            set_state(generator, state)
        return True
