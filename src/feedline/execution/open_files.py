"""Give a forked worker its own place in each file that its parent has open for reading.

After a fork, both processes share one offset in each open file. So one worker's `seek` moves the other's `read`, and
a dataset that opened its file in `__init__` gives other samples' bytes. Only Linux can open a descriptor's file anew.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat

_DESCRIPTORS = "/proc/self/fd"


def _is_read_only_file(descriptor: int) -> bool:
    """Writers must go on sharing their offset, or they would overwrite each other's lines in a log."""
    read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return read_only and stat.S_ISREG(os.fstat(descriptor).st_mode)


def read_offsets() -> dict[int, int]:
    """The offsets of the read-only regular files, by descriptor.

    The parent reads them just before it forks, since it may have moved them by the time that the child runs.
    """
    offsets = {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with contextlib.suppress(OSError):  # It has been closed since, as the listing's own descriptor has.
            if _is_read_only_file(descriptor):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def reopen(offsets: dict[int, int]) -> None:
    """Open these files anew, under the same descriptors. That also works for a file that has been deleted."""
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError):  # A file that we may no longer open stays shared.
            if not _is_read_only_file(descriptor):  # Another thread of the parent has reused the number.
                continue
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_NOFOLLOW  # The path below is itself a link.
            own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
            try:
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(own)
