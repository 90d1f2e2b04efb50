"""Files at URLs, read by ranges. A read that breaks is retried from where it broke.

HTTP goes through requests, since fsspec's client does not notice a server that ignores `Range`. No error, log line or
name here holds a credential: they may stand in a URL's user part or query, or in the options.
"""

from __future__ import annotations

import functools
import io
import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import requests
    from fsspec import AbstractFileSystem

T = TypeVar("T")
StorageOptions = Mapping[str, Any]  # Each file system has options of its own, such as `endpoint_url` or `headers`.
Token = str | bool | None  # For the Hub. None and True stand for the saved one, and False for none.
ATTEMPTS = 8  # In a row, with no byte gained.
FIRST_PAUSE, _LONGEST_PAUSE, _TIMEOUT = 0.25, 20.0, 60
_PASSING = {408, 425, 429, 500, 502, 503, 504}
_RANGE_BYTES, _RANGES_AHEAD = 2 << 20, 6
_WHOLE_BYTES = 1 << 30  # A file that cannot be read by ranges is held in memory, up to this.
_HASHES, _TIMES = ("ETag", "etag", "md5Hash", "CRC"), ("LastModified", "mtime", "updated", "created")
_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|\?[^\s'\"]*=[^\s'\"]*")

log = logging.getLogger("feedline")
_local = threading.local()
_cache_lock = threading.Lock()


def redact(text: str) -> str:
    return _SECRETS.sub("", text) if "@" in text or "?" in text else text


def is_url(path: str) -> bool:
    return "://" in path


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


class _Passing(OSError):
    def __init__(self, message: str, pause: float = 0) -> None:
        super().__init__(message)
        self.pause = pause


def retrying(attempt: Callable[[], T], url: str, progress: Callable[[], int] = int) -> T:
    failures, reached = 0, progress()
    while True:
        try:
            return attempt()
        except (FileNotFoundError, PermissionError) as error:
            raise type(error)(f"Cannot read {redact(url)}: {redact(str(error))}") from None
        except (ImportError, TypeError, ValueError):
            raise
        except Exception as error:  # Every client has its own errors for a connection that breaks.
            reason = redact(f"{type(error).__name__}: {error}".removeprefix("_Passing: "))
            asked = getattr(error, "pause", 0)
        if "Credentials" in reason.partition(":")[0]:
            raise PermissionError(f"Cannot read {redact(url)}: {reason}")
        failures = 1 if progress() > reached else failures + 1
        reached = progress()
        if failures >= ATTEMPTS:
            raise ConnectionError(f"Cannot read {redact(url)}, after {ATTEMPTS} attempts: {reason}")
        log.warning("Reading %s failed (%s). Trying again.", redact(url), reason)
        pause = FIRST_PAUSE * 2 ** (failures - 1) * random.SystemRandom().uniform(0.5, 1)
        time.sleep(max(min(pause, _LONGEST_PAUSE), min(asked, 300)))


def _get(url: str, options: StorageOptions, start: int, stop: int) -> requests.Response:
    import requests

    if getattr(_local, "owner", None) != os.getpid():
        _local.owner, _local.session = os.getpid(), requests.Session()
    if unknown := options.keys() - {"headers", "auth", "timeout", "verify"}:
        raise TypeError(f"HTTP has no storage option {unknown.pop()!r}. It has headers, auth, timeout and verify.")
    headers = {**options.get("headers", {}), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    try:
        response = _local.session.get(url, stream=True, **{"timeout": _TIMEOUT, **options, "headers": headers})
    except ValueError as error:  # Its message may quote a header.
        raise ValueError(f"Cannot ask for {redact(url)}: {type(error).__name__}") from None
    status = response.status_code
    if status in (200, 206, 416):
        return response
    response.close()
    if status in _PASSING:
        pause = response.headers.get("Retry-After", "")
        raise _Passing(f"HTTP {status}", int(pause) if pause.isdigit() else 0)
    raise (PermissionError if status in (401, 403) else FileNotFoundError)(f"HTTP {status} {response.reason}")


def _body(response: requests.Response) -> Iterator[bytes]:
    return response.raw.stream(1 << 16, decode_content=False)


def _tag(response: requests.Response) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""


def file_system(url: str, options: StorageOptions) -> tuple[AbstractFileSystem, str]:
    import fsspec

    try:
        return fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        raise ImportError(f"{error}. For s3://, install feedline[s3].") from error


@dataclass(frozen=True)
class Remote:
    url: str = field(repr=False)
    size: int
    tag: str  # Changes when the file does.
    options: StorageOptions = field(default_factory=dict, repr=False, compare=False)
    pinned: bool = False  # The URL names one version, whatever tag its server sends.

    @classmethod
    def ask(cls, url: str, options: StorageOptions) -> Remote:
        """Over HTTP. It asks for a byte, since signed URLs refuse HEAD."""

        def attempt() -> Remote:
            with _get(url, options, 0, 1) as response:
                ranged = response.status_code != 200
                total = response.headers.get("Content-Range" if ranged else "Content-Length", "").rpartition("/")[2]
                counted = sum(map(len, _body(response))) if ranged or not total else 0  # It frees the connection too.
                unstated = 0 if ranged else counted
                return cls(url, int(total) if total.isdigit() else unstated, _tag(response), options)

        return retrying(attempt, url)


def tag_of(info: Mapping[str, object], keys: tuple[str, ...] = _HASHES + _TIMES) -> str:
    """From what a file system of fsspec says about a file."""
    return str(next((info[key] for key in keys if info.get(key)), "")).strip('"')


def _changed(remote: Remote) -> ValueError:
    return ValueError(f"{redact(remote.url)} has changed since the dataset was opened.")


@functools.lru_cache(maxsize=256)
def _check_unchanged(remote: Remote, second: int) -> None:
    """fsspec gives no tag with a range, so this takes a request of its own. Hence once a second."""
    system, path = file_system(remote.url, remote.options)
    system.invalidate_cache(path)
    info = system.info(path)
    # A time may be spelled differently here than in the listing, so only a hash counts.
    if info["size"] != remote.size or tag_of(info, _HASHES) not in ("", remote.tag):
        raise _changed(remote)


class RemoteFile(io.RawIOBase):
    """`fetch` takes any range. `read` goes in order, with several ranges under way once it has got going."""

    def __init__(self, remote: Remote, ahead: bool = True) -> None:
        """A file that is never closed must not read `ahead`, since its threads would stay."""
        self._remote, self._position, self._streak, self._ahead = remote, 0, 0, ahead
        self._last = -1, b""
        self._whole: bytearray | None = None
        self._ranges: dict[int, Future[bytes]] = {}
        self._pool: ThreadPoolExecutor | None = None

    def _over_http(self, start: int, stop: int, data: bytearray) -> None:
        remote = self._remote
        with _get(remote.url, remote.options, start + len(data), stop) as response:
            stated = re.match(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
            resized = response.status_code == 416 or (stated and stated[2] not in ("*", str(remote.size)))
            if resized or (not remote.pinned and _tag(response) != remote.tag):
                raise _changed(remote)
            if response.status_code == 206:
                if not stated or int(stated[1]) != start + len(data):
                    raise ValueError(f"The server of {redact(remote.url)} sent another range than it was asked for.")
                for piece in _body(response):
                    data += piece
            elif remote.size > _WHOLE_BYTES:
                raise ValueError(
                    f"The server of {redact(remote.url)} ignores Range, and the file is too large to hold. Download it."
                )
            elif len(whole := bytearray().join(_body(response))) == remote.size:
                self._whole, data[:] = whole, whole[start:stop]

    def _over_fsspec(self, start: int, stop: int, data: bytearray) -> None:
        system, path = file_system(self._remote.url, self._remote.options)
        if "::" not in self._remote.url:
            _check_unchanged(self._remote, int(time.monotonic()))
            data += system.cat_file(path, start=start + len(data), end=stop)
            return
        with _cache_lock, system.open(path) as file:  # fsspec's caches are not safe for threads.
            file.seek(start + len(data))
            data += file.read(stop - start - len(data))

    def fetch(self, start: int, stop: int) -> bytes:
        stop, data = min(stop, self._remote.size), bytearray()
        if self._whole is not None:
            return bytes(self._whole[start:stop])

        def attempt() -> None:
            (self._over_http if is_http(self._remote.url) else self._over_fsspec)(start, stop, data)
            if len(data) < stop - start:
                raise _Passing("the connection closed early")

        if start < stop:
            retrying(attempt, self._remote.url, data.__len__)
        return bytes(data[: max(stop - start, 0)] if len(data) > stop - start else data)

    def _range(self, number: int) -> bytes:
        if not self._ahead:
            if self._last[0] != number:
                self._last = number, self.fetch(number * _RANGE_BYTES, (number + 1) * _RANGE_BYTES)
            return self._last[1]
        if number not in self._ranges or min(self._ranges) < number:
            self._streak = self._streak + 1 if number - 1 in self._ranges else 0
        self._pool = self._pool or ThreadPoolExecutor(_RANGES_AHEAD, "feedline")
        wanted = range(number, number + min(1 + 3 * self._streak, _RANGES_AHEAD))
        self._ranges = {
            n: self._ranges.get(n) or self._pool.submit(self.fetch, n * _RANGE_BYTES, (n + 1) * _RANGE_BYTES)
            for n in wanted
        }
        return self._ranges[number].result()

    def read(self, size: int | None = -1) -> bytes:
        stop = self._remote.size if size is None or size < 0 else min(self._position + size, self._remote.size)
        pieces = []
        while self._position < stop:
            number, offset = divmod(self._position, _RANGE_BYTES)
            pieces.append(self._range(number)[offset : offset + stop - self._position])
            self._position += len(pieces[-1])
        return b"".join(pieces)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._remote.size)[whence], 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
        super().close()
