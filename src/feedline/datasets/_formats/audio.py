"""Audio columns: WAV, FLAC, MP3 and Ogg through libsndfile, resampled by soxr. Both release the GIL."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import soundfile
import soxr
from numpy.typing import ArrayLike

from feedline.core.batch import ArrayBatch, Batch, Form, Record, Rows
from feedline.core.deferred import torch
from feedline.datasets._formats.media import contents, describe_cell
from feedline.datasets.features import Audio

MOST_SAMPLES = 1 << 32  # Over all channels: 12 hours of stereo at 48 kHz.


@dataclass
class AudioSamples:
    data: torch.Tensor  # Channels by samples.
    sample_rate: int
    duration_seconds: float
    pts_seconds: float = 0.0


class Sound(dict[str, Any]):
    """`array`, `sampling_rate` and `path`. It also answers as the decoder of `datasets` does."""

    def get_all_samples(self) -> AudioSamples:
        data = torch.from_numpy(np.atleast_2d(self["array"]))
        return AudioSamples(data, self["sampling_rate"], data.shape[1] / self["sampling_rate"])


def encode(array: ArrayLike, rate: int) -> bytes:
    """A WAV file. `array` is samples, or channels by samples."""
    array, file = np.asarray(array), io.BytesIO()
    pcm = {np.dtype(np.int16): "PCM_16", np.dtype(np.int32): "PCM_32"}.get(array.dtype)
    soundfile.write(file, (array if pcm else array.astype(np.float32)).T, rate, pcm or "FLOAT", format="WAV")
    return file.getvalue()


def _decode(data: bytes, feature: Audio) -> tuple[np.ndarray, int]:
    with soundfile.SoundFile(io.BytesIO(data)) as file:
        if file.frames * file.channels > MOST_SAMPLES:
            raise ValueError(f"it declares more than {MOST_SAMPLES:,} samples")
        samples, rate = file.read(dtype="float32", always_2d=True), file.samplerate
    channels = feature.num_channels or 1
    if samples.shape[1] != channels:
        if min(samples.shape[1], channels) > 1:
            raise ValueError(f"its {samples.shape[1]} channels cannot be made into {channels}")
        samples = (samples @ np.full(samples.shape[1], 1 / samples.shape[1], np.float32))[:, None].repeat(channels, 1)
    if feature.sampling_rate not in (None, rate):
        samples, rate = soxr.resample(samples, rate, feature.sampling_rate), feature.sampling_rate
    return np.ascontiguousarray(samples.T if channels > 1 else samples[:, 0]), rate


def decode_sounds(array: pa.Array, feature: Audio, form: Form, column: str) -> Batch:
    sounds = []
    for number, data in enumerate(contents(array)):
        try:
            sounds.append(_decode(data, feature))
        except (soundfile.SoundFileError, ValueError) as error:
            reason = getattr(error, "error_string", error)
            raise ValueError(f"Cannot decode the sound {describe_cell(array, column, number)}: {reason}") from error
    if form == "python":
        paths = array.field("path").to_pylist()
        return Rows(
            [
                Sound(path=path, array=samples, sampling_rate=rate)
                for path, (samples, rate) in zip(paths, sounds, strict=True)
            ]
        )
    arrays = [torch.from_numpy(samples) if form == "tensor" else samples for samples, _ in sounds]
    return Record([Rows(arrays), ArrayBatch(np.array([rate for _, rate in sounds]), form)], ["array", "sampling_rate"])
