"""Messages and descriptors between the parent and one worker."""

from __future__ import annotations

import os
import socket
import struct
import weakref
from collections.abc import Sequence

_LENGTH = struct.Struct("=Q")
MOST_DESCRIPTORS = 64  # In one message. They are all open at once on arrival.

_parent_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    # A worker learns that its parent is gone from the end of its channel. No other process may hold that open.
    for end in list(_parent_ends):
        end.close()


os.register_at_fork(after_in_child=_close_inherited)


def open_channel() -> tuple[socket.socket, socket.socket]:
    """The parent's end and the worker's."""
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)
    _parent_ends.add(ours)
    return ours, theirs


def send(end: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    header = _LENGTH.pack(len(message))
    if descriptors:
        socket.send_fds(end, [header], descriptors)
        end.sendall(message)
    else:
        end.sendall(header + message)


def receive(end: socket.socket) -> tuple[bytes, list[int]]:
    """Raises EOFError once the other side has gone, even in the middle of a message."""
    try:
        header, descriptors, flags, _ = socket.recv_fds(end, _LENGTH.size, MOST_DESCRIPTORS)
        if flags & socket.MSG_CTRUNC:
            raise OSError("Too many files are open to receive a batch from a worker. Raise `ulimit -n`.")
        try:
            header += _exactly(end, _LENGTH.size - len(header))
            (length,) = _LENGTH.unpack(header)
            return _exactly(end, length), descriptors
        except EOFError:
            for descriptor in descriptors:
                os.close(descriptor)
            raise
    except ConnectionError:
        raise EOFError from None


def _exactly(end: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        piece = end.recv(size - len(data), socket.MSG_WAITALL)
        if not piece:
            raise EOFError
        data += piece
    return data
