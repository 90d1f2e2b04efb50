"""The last leg: batches into pinned memory and onto a device, on a thread and a stream of their own.

That thread waits for each copy to end. So a host buffer is held for as long as it is read, and what is delivered is
whole, whatever stream the consumer is on.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from feedline.core import buffers
from feedline.core.destination import Untoned
from feedline.execution.executor import size_of

_BACKGROUND_BYTES = 256 << 10  # A smaller batch is moved sooner than it is handed to a thread.


def usable_device(wanted: torch.device | str | int) -> torch.device:
    """With its index, which by default is that of the current device."""
    device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    if device.type in ("cpu", "meta"):
        return device
    module = torch.get_device_module(device)
    count = module.device_count() if module.is_available() else 0
    if (device.index or 0) >= count:
        raise RuntimeError(
            f"device={wanted!r} is not there: torch sees {count} {device.type} devices. Check the driver and that "
            "torch is built for it, or leave device= out."
        )
    return torch.device(device.type, torch.accelerator.current_device_index()) if device.index is None else device


class PinnedPool(buffers.BufferPool):
    def __init__(self, spare: int, index: int) -> None:
        super().__init__(spare)
        self.index = index  # Pinning needs a context, and a new thread would make one on device 0.

    def _allocate(self, capacity: int) -> memoryview:
        with torch.accelerator.device_index(self.index):
            return torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data


def map_leaves(change: Callable[[Any], Any], batch: Any) -> Any:
    """The same structure, in the same types."""
    if isinstance(batch, Mapping):
        changed = {key: map_leaves(change, value) for key, value in batch.items()}
        if type(batch) is dict or not isinstance(batch, MutableMapping):
            return changed
        twin = copy.copy(batch)
        twin.update(changed)
        return twin
    own_way = type(batch) is Untoned or hasattr(batch, "to") or hasattr(batch, "pin_memory")
    if own_way or not isinstance(batch, list | tuple):
        return change(batch)
    fields = [map_leaves(change, field) for field in batch]
    return type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)


class SideStream:
    """Work inside `with stream.used():` runs beside the training, and has ended when the block has."""

    def __init__(self, device: torch.device | None) -> None:
        self._stream = torch.cuda.Stream(device) if device is not None and device.type == "cuda" else None

    def follow_current(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    @contextlib.contextmanager
    def used(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


class _Started(NamedTuple):
    future: Future[Any]


class Mover:
    """`device` is None if batches are only to be pinned."""

    def __init__(self, device: torch.device | None, pool: buffers.BufferPool) -> None:
        self._device, self._pool = device, pool
        self._side = SideStream(device)  # For copies.
        self.working = SideStream(device)  # For making batches.
        self._thread: ThreadPoolExecutor | None = None

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(self._pool, PinnedPool) or tensor.layout != torch.strided or tensor.is_pinned():
            return tensor
        plain = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        if not (plain and tensor.is_contiguous()) or tensor.nbytes < buffers.SMALL:
            return tensor.pin_memory()
        return torch.from_numpy(self._pool.take(tensor.nbytes)).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _send(self, held: list[torch.Tensor], leaf: Any) -> Any:
        if type(leaf) is Untoned:
            return leaf._replace(pixels=self._send(held, leaf.pixels)).finished()
        if not isinstance(leaf, torch.Tensor) or not leaf.is_cpu:
            return leaf
        pinned = self._pinned(leaf)
        held.append(pinned)  # Until the copy has ended.
        return pinned if self._device is None else pinned.to(self._device, non_blocking=self._device.type == "cuda")

    def _move(self, batch: Any) -> Any:
        held: list[torch.Tensor] = []
        with torch.accelerator.device_index(getattr(self._pool, "index", None)), self._side.used():
            return map_leaves(functools.partial(self._send, held), batch)

    def start(self, batch: Any) -> Any:
        """What to give `deliver` later, in place of the batch."""
        if type(batch) is _Started or size_of(batch) < _BACKGROUND_BYTES:
            return batch
        self._thread = self._thread or ThreadPoolExecutor(1, "feedline")
        return _Started(self._thread.submit(self._move, batch))

    def _hand_over(self, leaf: Any) -> Any:
        """An object that moves itself does so here, since we cannot see its tensors to make them safe."""
        if self._device is None:
            return leaf.pin_memory() if hasattr(leaf, "pin_memory") and not isinstance(leaf, torch.Tensor) else leaf
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda and leaf.layout == torch.strided:
            leaf.record_stream(torch.cuda.current_stream(leaf.device))  # Or its memory could be reused while in use.
        return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf

    def deliver(self, batch: Any) -> Any:
        return map_leaves(self._hand_over, batch.future.result() if type(batch) is _Started else self._move(batch))

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False)
            self._thread = None
