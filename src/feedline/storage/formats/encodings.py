"""Which encoding a text file has."""

from __future__ import annotations

import charset_normalizer

SAMPLE_BYTES = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def detect_encoding(sample: bytes, name: object) -> str:
    """`sample` is a file's first SAMPLE_BYTES."""
    if sample.isascii() and b"\0" not in sample:  # Asking costs more than reading a small file does.
        return "utf_8"
    if len(sample) >= SAMPLE_BYTES:  # Do not end inside a character.
        end = max(sample.rfind(b"\n"), sample.rfind(b" "))
        sample = sample[: end // 4 * 4 if b"\0" in sample[:64] else end]
    found = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False)
    # Text that is valid UTF-8 is next to never anything else, however odd its characters look.
    match = next((m for m in found if "utf_8" in m.could_be_from_charset and b"\0" not in sample[:64]), found.best())
    if match is None:
        raise ValueError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Pass its encoding=.")
    return "utf_8" if "utf_8" in match.could_be_from_charset else match.encoding
