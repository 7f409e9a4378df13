"""Reading this machine's files without holding up the event loop."""

from __future__ import annotations

import asyncio
import hashlib
import os
import stat
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
BLOCK = 1024 * 1024
if sys.platform == "win32":
    _READ = os.O_RDONLY | os.O_BINARY
else:
    _READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


class Stop(threading.Event):
    """Tells work in a thread that its caller was cancelled."""

    def check(self) -> None:
        if self.is_set():
            raise asyncio.CancelledError


async def off_loop(work: Callable[[Stop], T]) -> T:
    """Run `work` in a thread. It has ended by the time this returns or raises."""
    stop = Stop()
    future = asyncio.get_running_loop().run_in_executor(None, work, stop)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        stop.set()
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([future])
        raise


def open_regular(path: bytes) -> tuple[int, os.stat_result]:
    """Open a plain file for reading. A FIFO that took its place counts as missing."""
    descriptor = os.open(path, _READ)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError(2, "No longer a plain file", path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, status


def hash_file(path: bytes, stop: Stop) -> tuple[bytes, int, os.stat_result]:
    """Return the SHA-256 in hex, the number of bytes it covers, and the stat data from before."""
    descriptor, status = open_regular(path)
    try:
        digest, left = hashlib.sha256(), status.st_size
        while left and (block := os.read(descriptor, min(left, BLOCK))):
            stop.check()
            digest.update(block)
            left -= len(block)
    finally:
        os.close(descriptor)
    return digest.hexdigest().encode(), status.st_size - left, status


def mode_of(status: os.stat_result) -> int:
    """The mode that a file gets on a node."""
    if sys.platform == "win32":
        # Python says that everyone may write there, and cannot tell which files are scripts.
        return stat.S_IFMT(status.st_mode) | 0o755
    return status.st_mode


def link_target(path: bytes) -> bytes:
    """What a symlink points to, with a node's slashes."""
    return os.readlink(path).replace(os.sep.encode(), b"/")


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def explain(error: OSError, path: object) -> str:
    name = error.filename if isinstance(error.filename, str | bytes) else str(path)
    return f"{readable(os.fsencode(name))}: {error.strerror or error}"


def readable(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
