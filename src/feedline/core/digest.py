"""A digest of nested data that is the same in every process."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import numpy as np

from feedline.core.deferred import is_tensor, torch


def _feed(state: hashlib._Hash, value: object) -> None:
    if is_tensor(value) and value.layout == torch.strided and not value.is_nested:
        state.update(f"{value.dtype}{tuple(value.shape)}".encode())
        dense = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().flatten())
        state.update(dense.view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        state.update(f"{value.dtype}{value.shape}".encode())
        state.update(value.tobytes())
    elif isinstance(value, bytes):
        state.update(value)
    elif isinstance(value, Mapping):
        _feed(state, list(value.items()))
    elif isinstance(value, list | tuple | np.ndarray):
        state.update(b"[")
        for item in value:
            _feed(state, item)
        state.update(b"]")
    else:  # The text of any other object may hold its address.
        plain = isinstance(value, str | int | float | np.generic)
        state.update((f"{value!r}," if plain else type(value).__name__).encode())


def digest(value: object) -> str:
    """32 hex digits for nested containers of arrays, numbers and text. Any other object counts only by its class."""
    state = hashlib.sha256()
    _feed(state, value)
    return state.hexdigest()[:32]
