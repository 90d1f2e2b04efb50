"""The last leg: batches into pinned memory and onto a device, on a thread and a stream of their own.

That thread waits for each copy to end, so what is delivered is whole, whatever stream the consumer is on.

Every question to the accelerator is asked here, and only for a loader that has `device` or `pin_memory`. Even asking
whether CUDA is available starts its driver, and a process that is forked after that cannot use it.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.core.destination import Unnormalized
from feedline.core.memory import buffers
from feedline.execution.executor import size_of

K = TypeVar("K")
T = TypeVar("T")
_BACKGROUND_BYTES = 256 << 10  # A smaller batch is moved sooner than it is handed to a thread.
_THREAD_SAFE = ("cpu", "cuda", "meta")  # Driving another device, such as MPS, from two threads can abort the process.


def usable_device(wanted: torch.device | str | int) -> torch.device:
    """The wanted device with an index, by default that of the current device. Raises if there is no such device."""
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


def pinning_index(device: torch.device | None, pin_memory: bool) -> int | None:
    """The number of the accelerator for which a loader with these settings pins memory. None if it pins none."""
    if device is not None:
        return device.index if device.type == "cuda" else None
    if not pin_memory:
        return None
    if not torch.accelerator.is_available():
        warnings.warn("pin_memory is set, but there is no accelerator, so memory is not pinned.", stacklevel=2)
        return None
    return None if torch.backends.mps.is_available() else torch.accelerator.current_device_index()


class PinnedPool(buffers.BufferPool):
    """Buffers from torch's allocator of pinned memory, which is all that ever reuses them.

    A `non_blocking` copy goes on reading pinned memory after its tensor has died. That allocator waits for such a
    copy, but it learns of one only if the tensor has the storage that it handed out. Batches are made through NumPy,
    which hides that storage, so each tensor must go through `pinned`. User code must never get these buffers.
    """

    def __init__(self, index: int) -> None:
        super().__init__(spare=0)
        self.index = index  # Pinning needs a context, and a new thread would make one on device 0.
        self._blocks: dict[int, torch.UntypedStorage] = {}  # Those that an array is on, by address.

    def take(self, size: int) -> NDArray[np.uint8]:
        with torch.accelerator.device_index(self.index):
            block = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._blocks[block.data_ptr()] = block.untyped_storage()
        array = buffers.lease(block.numpy().data, 0, size)
        weakref.finalize(array, self._blocks.pop, block.data_ptr())
        return array

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values, on a storage that the allocator knows. A tensor that was made here is not copied."""
        if tensor.layout == torch.strided and not tensor.is_nested:
            for start, block in self._blocks.copy().items():  # Other threads add and drop blocks.
                if 0 <= (offset := tensor.data_ptr() - start) < block.nbytes():
                    if type(tensor) is not torch.Tensor:
                        return tensor.clone().pin_memory()
                    return tensor.new_empty(0).set_(block, offset // tensor.itemsize, tensor.shape, tensor.stride())
        return tensor.pin_memory()


def _with_values(mapping: Mapping[K, T], values: dict[K, T]) -> Mapping[K, T]:
    if type(mapping) is dict:
        return values
    try:
        if not isinstance(mapping, MutableMapping):
            kind: Callable[..., Mapping[K, T]] = type(mapping)
            return kind(values)
        twin = copy.copy(mapping)  # It keeps any attributes.
        twin.update(values)
    except TypeError:
        return values
    return twin


def _with_items(sequence: Sequence[T], items: list[T]) -> Sequence[T]:
    if type(sequence) is list:
        return items
    try:
        if not isinstance(sequence, MutableSequence):
            kind: Callable[..., Sequence[T]] = type(sequence)
            return kind(*items) if hasattr(sequence, "_fields") else kind(items)
        twin = copy.copy(sequence)
        for number, item in enumerate(items):
            twin[number] = item
    except TypeError:
        return items
    return twin


def map_leaves(change: Callable[[object], object], batch: object, method: str = "to") -> Any:
    """The same structure, in the same types. Whatever has a `method` of that name is a leaf, as tensors are."""
    if type(batch) is Unnormalized or callable(getattr(batch, method, None)):
        return change(batch)
    if isinstance(batch, Mapping):
        return _with_values(batch, {key: map_leaves(change, value, method) for key, value in batch.items()})
    if isinstance(batch, Sequence) and not isinstance(batch, str | bytes | bytearray | memoryview | range):
        return _with_items(batch, [map_leaves(change, item, method) for item in batch])
    return change(batch)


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
    future: Future[object]


class Mover:
    """Pins batches and moves them. `device` is None if they are only pinned, and `pool` is None if they are not."""

    def __init__(self, device: torch.device | None, pool: PinnedPool | None) -> None:
        self._device, self._pool = device, pool
        self._side = SideStream(device)  # For copies.
        self.working = SideStream(device)  # For making batches.
        self._thread: ThreadPoolExecutor | None = None

    def _pin(self, leaf: object) -> object:
        if self._pool is None:
            return leaf
        if isinstance(leaf, torch.Tensor):
            return self._pool.pinned(leaf) if leaf.is_cpu else leaf
        return pin() if callable(pin := getattr(leaf, "pin_memory", None)) else leaf

    def _send(self, leaf: object) -> object:
        if type(leaf) is Unnormalized:
            return leaf._replace(pixels=self._send_tensor(leaf.pixels)).finished()
        return self._send_tensor(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def _send_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self._device is not None
        if not tensor.is_cpu:
            return tensor
        source = self._pool.pinned(tensor) if self._pool is not None and tensor.layout == torch.strided else tensor
        return source.to(self._device, non_blocking=self._device.type == "cuda")

    def _move(self, batch: object) -> object:
        with torch.accelerator.device_index(None if self._pool is None else self._pool.index), self._side.used():
            return map_leaves(self._pin, batch, "pin_memory") if self._device is None else map_leaves(self._send, batch)

    def start(self, batch: object) -> Any:
        """Begin to move a large batch in the background. The result is what to give `deliver` in place of the batch."""
        if self._device is not None and self._device.type not in _THREAD_SAFE:
            return batch
        if type(batch) is _Started or size_of(batch) < _BACKGROUND_BYTES:
            return batch
        self._thread = self._thread or ThreadPoolExecutor(1, "feedline")
        return _Started(self._thread.submit(self._move, batch))

    def _hand_over(self, leaf: object) -> object:
        """An object that moves itself does so here, since we cannot see its tensors to make them safe."""
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda and leaf.layout == torch.strided:
            leaf.record_stream(torch.cuda.current_stream(leaf.device))  # Or its memory could be reused while in use.
        return move(self._device) if callable(move := getattr(leaf, "to", None)) else leaf

    def deliver(self, batch: object) -> Any:
        """The batch on its device, ready for use on the caller's current stream."""
        moved = batch.future.result() if type(batch) is _Started else self._move(batch)
        return moved if self._device is None else map_leaves(self._hand_over, moved)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False)
            self._thread = None
