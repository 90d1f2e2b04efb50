"""JPEGs through nvImageCodec. Which of its decoders gets a file goes by the file alone, so that runs repeat."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia import nvimgcodec

from feedline.core.memory.buffers import address_of
from feedline.kernels.decode import most_pixels
from feedline.kernels.jpeg import whole_and_orientation

HARDWARE_SHARE = 0.65  # The hardware engine and the CUDA decoder work side by side, and end together at about this.
_ON_HOST = -99999  # The library's number for no GPU.


@functools.cache
def _decoder(device: torch.device, hardware: bool) -> tuple[nvimgcodec.Decoder, threading.Lock]:
    kind = nvimgcodec.BackendKind
    if device.type == "cuda":
        index = device.index
        kinds = [kind.HW_GPU_ONLY, kind.HYBRID_CPU_GPU] if hardware else [kind.HYBRID_CPU_GPU]
    else:
        index = _ON_HOST
        kinds = [kind.CPU_ONLY]
    backends = [nvimgcodec.Backend(each, 1.0, nvimgcodec.LoadHintPolicy.FIXED) for each in kinds]
    return nvimgcodec.Decoder(index, backends=backends, options=":fancy_upsampling=1"), threading.Lock()


def _parsed(data: NDArray[np.uint8]) -> tuple[nvimgcodec.CodeStream, int] | None:
    """The code stream and EXIF orientation of a whole, baseline, grey or colour JPEG of a permitted size."""
    whole, orientation = whole_and_orientation(address_of(data), len(data))
    if not whole:
        return None
    try:
        stream = nvimgcodec.CodeStream(data)
        usable = stream.num_channels in (1, 3) and stream.height * stream.width <= most_pixels()
    except RuntimeError:
        return None
    return (stream, orientation) if usable else None


def decode(
    files: Sequence[NDArray[np.uint8]], device: torch.device, hardware: bool
) -> list[tuple[torch.Tensor, int] | None]:
    """Each file as it is stored, in rows of RGB pixels, and its EXIF orientation. None leaves one to the CPU."""
    results: list[tuple[torch.Tensor, int] | None] = [None] * len(files)
    parsed = {number: pair for number, data in enumerate(files) if (pair := _parsed(data)) is not None}
    if not parsed:
        return results
    on_gpu = device.type == "cuda"
    # On torch's stream, so that what torch does with the pixels comes after the decoding, and before they are freed.
    options = {"cuda_stream": torch.cuda.current_stream(device).cuda_stream} if on_gpu else {}
    params = nvimgcodec.DecodeParams(apply_exif_orientation=False)
    decoder, lock = _decoder(device, hardware)
    with lock:
        images = decoder.decode([stream for stream, _ in parsed.values()], params=params, **options)
    for (number, (_, orientation)), image in zip(parsed.items(), images, strict=True):
        if image is not None:
            results[number] = torch.as_tensor(image if on_gpu else np.asarray(image), device=device), orientation
    return results
