"""JPEGs through nvImageCodec. Which of its decoders gets a file goes by the file alone, so that runs repeat."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nvidia import nvimgcodec

from feedline.core.buffers import address_of
from feedline.kernels.decode import most_pixels
from feedline.kernels.jpeg import whole_and_orientation

HARDWARE_SHARE = 0.65  # The hardware engine and the CUDA decoder work side by side, and end together at about this.
_ON_HOST = -99999  # The library's number for no GPU.


@functools.cache
def _decoder(device: torch.device, hardware: bool) -> tuple[Any, threading.Lock]:
    kind = nvimgcodec.BackendKind
    kinds = [kind.HW_GPU_ONLY] * hardware + [kind.HYBRID_CPU_GPU] if device.type == "cuda" else [kind.CPU_ONLY]
    backends = [nvimgcodec.Backend(each, 1.0, nvimgcodec.LoadHintPolicy.FIXED) for each in kinds]
    index = device.index if device.type == "cuda" else _ON_HOST
    return nvimgcodec.Decoder(index, backends=backends, options=":fancy_upsampling=1"), threading.Lock()


def _parsed(data: np.ndarray) -> tuple[Any, int] | None:
    """For a whole, baseline, grey or colour JPEG of a permitted size."""
    whole, orientation = whole_and_orientation(address_of(data), len(data))
    with contextlib.suppress(RuntimeError):
        stream = nvimgcodec.CodeStream(data) if whole else None
        if stream is not None and stream.num_channels in (1, 3) and stream.height * stream.width <= most_pixels():
            return stream, orientation
    return None


def decode(files: Sequence[np.ndarray], device: torch.device, hardware: bool) -> list[tuple[torch.Tensor, int] | None]:
    """Each file as it is stored, in rows of RGB pixels, and its EXIF orientation. None leaves one to the CPU."""
    parsed, (decoder, lock) = list(map(_parsed, files)), _decoder(device, hardware)
    streams = [pair[0] for pair in parsed if pair is not None]
    options = {"cuda_stream": torch.cuda.current_stream(device).cuda_stream} if device.type == "cuda" else {}
    with lock:
        images = iter(decoder.decode(streams, params=nvimgcodec.DecodeParams(False), **options) if streams else ())
    results: list[tuple[torch.Tensor, int] | None] = []
    for pair in parsed:
        image = pair and next(images)
        pixels = image if image is None or device.type == "cuda" else np.asarray(image)
        results.append(None if pair is None or pixels is None else (torch.as_tensor(pixels, device=device), pair[1]))
    return results
