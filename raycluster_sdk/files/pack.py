"""Scanned files as a tar stream.

The headers are made here because `tarfile` takes ten times as long over each, and a `tar` process
could not tell whether it sent the content that was scanned.
"""

from __future__ import annotations

import hashlib
import os
import stat
import struct
import time
import zlib
from collections.abc import AsyncGenerator, Iterable, Iterator

import attrs

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.files.local import BLOCK, Stop, explain, off_loop, open_regular, stamp_of
from raycluster_sdk.model.tree import Entry, Tree, Turn

RECORD = 512
END_OF_ARCHIVE = bytes(2 * RECORD)
# Name, mode, owner and group, size, time; after the checksum come the kind, link and magic.
_BEFORE_SUM = struct.Struct("100s8s16s12s12s")
_AFTER_SUM = struct.Struct("c100s8s247x")
_NAME_FIELD = 100
_TRIES = 4
# One long write moves a file's times only as it begins.
_STILL_S = 0.25
UNSTEADY = "it keeps changing while it is read, and was not copied. Try again once it is written"


@attrs.define
class Changes:
    """The entries that were no longer as they were scanned, when their turn came."""

    # Those that were packed whole, each with what it has become.
    newer: dict[Entry, Entry] = attrs.Factory(dict)
    gone: list[Entry] = attrs.Factory(list)
    # Logs and the like. What the archive has of them must not be used.
    growing: list[Entry] = attrs.Factory(list)


class Packer:
    """Makes the members of one GNU tar archive."""

    def __init__(self, owner: str | None) -> None:
        self._ids = b"".join(_number(int(part), 8) for part in (owner or "0:0").split(":"))
        self.bytes_read = 0

    def note(self, name: bytes, content: bytes = b"") -> bytes:
        """A small file of our own."""
        header = self._header(name, b"0", 0o600, len(content), 0)
        return header + content + _padding(len(content))

    def members(
        self, tree: Tree, entries: Iterable[Entry], prefix: bytes, changes: Changes
    ) -> Iterator[bytes]:
        """Pack `entries` under `prefix`, and note in `changes` those no longer as scanned."""
        top = bytes(tree.source)
        for entry in entries:
            below, seconds = entry.name[1:], entry.mtime_ns // 1_000_000_000
            name = prefix + below
            if stat.S_ISDIR(entry.mode):
                yield self._header(name, b"5", entry.mode, 0, seconds)
            elif stat.S_ISLNK(entry.mode):
                yield self._header(name, b"2", entry.mode, 0, seconds, entry.content)
            elif entry.name in tree.held:
                yield self._header(name, b"0", entry.mode, entry.size, seconds)
                yield tree.held[entry.name] + _padding(entry.size)
                self.bytes_read += entry.size
            else:
                try:
                    yield from self._file(top + below, name, entry, changes)
                except OSError as error:
                    raise ConfigError(f"cannot read {explain(error, tree.source)}") from None

    def _file(self, path: bytes, name: bytes, entry: Entry, changes: Changes) -> Iterator[bytes]:
        """Pack a file that holds still while it is read. A later member replaces an earlier one."""
        sizes: list[int] = []
        for _ in range(_TRIES):
            try:
                descriptor, status = open_regular(path)
            except (FileNotFoundError, NotADirectoryError):
                if sizes:
                    raise OSError(0, UNSTEADY, path) from None
                changes.gone.append(entry)
                return
            try:
                sizes.append(status.st_size)
                if status.st_size > BLOCK and not _holds_still(descriptor, status):
                    continue
                # Only a file whose stat data cannot vouch for it is hashed again.
                stamp = stamp_of(status)
                digest = hashlib.sha256() if entry.content and stamp != entry.stamp else None
                size = left = status.st_size
                seconds = status.st_mtime_ns // 1_000_000_000
                part = self._header(name, b"0", entry.mode, size, seconds)
                while left:
                    block = os.read(descriptor, min(left, BLOCK))
                    if not block:
                        # The file has shrunk, but the header has promised these bytes.
                        block, stamp = bytes(min(left, BLOCK)), ()
                    if digest:
                        digest.update(block)
                    left -= len(block)
                    self.bytes_read += len(block)
                    part += block
                    if left:
                        yield part
                        part = b""
                after = os.fstat(descriptor)
            finally:
                os.close(descriptor)
            yield part + _padding(size)
            if stamp_of(after) == stamp:
                if digest and (content := digest.hexdigest().encode()) != entry.content:
                    changes.newer[entry] = entry._replace(size=size, content=content)
                return
            sizes.append(after.st_size)
        if sizes != sorted(sizes) or sizes[0] == sizes[-1]:
            raise OSError(0, UNSTEADY, path)
        changes.growing.append(entry)

    def _header(
        self, name: bytes, kind: bytes, mode: int, size: int, seconds: int, link: bytes = b""
    ) -> bytes:
        long = b""
        if len(link) > _NAME_FIELD:
            long += self._long(b"K", link)
        if len(name) > _NAME_FIELD:
            long += self._long(b"L", name)
        before = _BEFORE_SUM.pack(
            name, b"%07o" % (mode & 0o7777), self._ids, _number(size, 12), _number(seconds, 12)
        )
        after = _AFTER_SUM.pack(kind, link, b"ustar  ")
        # The low half of an Adler-32 is one more than the sum of the bytes, up to 65,520.
        total = (zlib.adler32(before) & 0xFFFF) + (zlib.adler32(after) & 0xFFFF) - 2 + 8 * ord(" ")
        return b"%s%s%06o\0 %s" % (long, before, total, after)

    def _long(self, kind: bytes, text: bytes) -> bytes:
        text += b"\0"
        return self._header(b"././@LongLink", kind, 0, len(text), 0) + text + _padding(len(text))


async def in_blocks(parts: Iterator[bytes], turn: Turn) -> AsyncGenerator[bytes]:
    """Draw `parts` in a thread, and join them into blocks that are worth a write."""

    def draw(stop: Stop) -> bytes:
        drawn, size = [], 0
        with turn:
            for part in parts:
                stop.check()
                drawn.append(part)
                size += len(part)
                if size >= BLOCK:
                    break
        return b"".join(drawn)

    while block := await off_loop(draw):
        yield block


def _holds_still(descriptor: int, status: os.stat_result) -> bool:
    if abs(time.time() - status.st_ctime) < _STILL_S:
        time.sleep(_STILL_S)
    return stamp_of(os.fstat(descriptor)) == stamp_of(status)


def _number(value: int, width: int) -> bytes:
    if 0 <= value < 8 ** (width - 1):
        return b"%0*o\0" % (width - 1, value)
    return (b"\xff" if value < 0 else b"\x80") + value.to_bytes(width - 1, signed=True)


def _padding(size: int) -> bytes:
    return bytes(-size % RECORD)
