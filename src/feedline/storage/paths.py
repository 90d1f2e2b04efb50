"""Many paths in two arrays.

A list of strings costs three times the memory, and a forked worker copies it just by reading it, since that writes
reference counts. Kernels can read these arrays too.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable

import numpy as np

_CHUNK = 4096


class PathList:
    """Path `i` is `names[starts[i] : starts[i + 1] - 1]`, and a zero byte follows it."""

    def __init__(self, paths: Iterable[str], root: str | os.PathLike[str] = "") -> None:
        self.root = os.fspath(root)
        names, count, remaining = bytearray(), 0, iter(paths)
        starts = [np.zeros(1, np.int64)]
        while chunk := list(itertools.islice(remaining, _CHUNK)):
            encoded = os.fsencode("\0".join(chunk) + "\0")
            starts.append(np.flatnonzero(np.frombuffer(encoded, np.uint8) == 0) + len(names) + 1)
            names += encoded
            count += len(chunk)
        self.names, self.starts = np.frombuffer(names, np.uint8), np.concatenate(starts)
        if len(self) != count:
            raise ValueError("A path contains a zero byte")

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(self.names[self.starts[index] : self.starts[index + 1] - 1].tobytes())

    def identity(self) -> list[bytes]:
        """The paths below the root, so that a folder is the same data wherever it is mounted."""
        root = os.fsencode(os.path.join(self.root, ""))
        return [(b"\0" + self.names.tobytes()).replace(b"\0" + root, b"\0")]
