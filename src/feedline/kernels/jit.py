"""The decorators that every kernel uses.

Numba compiles a function anew for each literal that it is called with. That is why callers write `np.int64(0)` for 0.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import numba
from numba.core.dispatcher import Dispatcher

P = ParamSpec("P")
T = TypeVar("T")

# Numba checks only a kernel's own file before it reuses compiled code, although that code includes the kernels
# it calls in other files. A digest of them all, in the cache entry's name, keeps stale code from loading.
_SOURCES = hashlib.blake2b(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))), digest_size=4
).hexdigest()


def kernel(function: Callable[P, T]) -> Callable[P, T]:
    """Compile `function` on first use, for calls from Python. The result is kept on disk."""
    function.__qualname__ += f"_{_SOURCES}"
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True, no_cfunc_wrapper=True)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder is writable.
        return numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)


def helper(function: Callable[..., object]) -> Dispatcher:
    """Compile `function` into the kernels that call it. Calling it from Python crashes the interpreter."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
