"""Writing a tar stream from a node into a local folder, trusting nothing in it.

Every step goes through the descriptor of a folder that was opened without following links, so
neither a name nor a link, from the stream or already on disk, leads outside.
"""

from __future__ import annotations

import collections
import contextlib
import os
import stat
import tarfile
from collections.abc import Callable, Generator
from pathlib import Path

from raycluster_sdk.files.local import readable
from raycluster_sdk.files.pack import RECORD
from raycluster_sdk.files.remote import partial_name

# A step of the reader: it is sent chunks for as long as it needs more.
Reading = Generator[None, bytes, None]
_LONGEST_NAME = 64 * 1024


class BadArchiveError(Exception):
    """The stream is not what our script sends."""


class Unpacker:
    """Takes a GNU tar stream in chunks. With `file_name`, it must hold one plain file.

    Files get their names from `commit`, since only the sender's end tells that they are whole.
    """

    def __init__(self, folder: Path, file_name: bytes | None) -> None:
        self.complete = False
        self._file_name = file_name
        self._unread = memoryview(b"")
        folder.mkdir(parents=True, exist_ok=True)
        self._top = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        # The open folders below the top: name, descriptor, and the mode and time to leave with.
        self._path: list[tuple[bytes, int, int, float | None]] = []
        # The files that have come: their folders, their scratch name and their name.
        self._arrived: collections.deque[tuple[list[bytes], str, bytes]] = collections.deque()
        self._reader = self._read()
        next(self._reader)

    def feed(self, chunk: bytes) -> None:
        with contextlib.suppress(StopIteration):
            self._reader.send(chunk)

    def commit(self) -> None:
        while self._arrived:
            folders, partial, name = self._arrived[0]
            _rename(self._enter(folders, again=True), partial, name)
            self._arrived.popleft()

    def close(self) -> None:
        """Delete the files that have no name yet, and give the open folders their modes."""
        self._reader.close()
        for folders, partial, _ in self._arrived:
            with contextlib.suppress(OSError):
                os.unlink(partial, dir_fd=self._enter(folders, again=True))
        with contextlib.ExitStack() as steps:
            steps.callback(os.close, self._top)
            for _ in self._path:
                steps.callback(self._leave)

    def _read(self) -> Reading:
        long: dict[bytes, bytes] = {}
        while True:
            header = bytearray()
            yield from self._take(RECORD, header.extend)
            if not any(header):
                break
            try:
                member = tarfile.TarInfo.frombuf(bytes(header), "latin-1", "strict")
            except tarfile.HeaderError as error:
                raise BadArchiveError(str(error)) from None
            if member.size < 0 or abs(member.mtime) > 2**40:
                raise BadArchiveError("a size or a time is out of range")
            if member.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
                if member.size > _LONGEST_NAME:
                    raise BadArchiveError("a name is too long")
                text = bytearray()
                yield from self._take(member.size, text.extend)
                long[member.type] = bytes(text).partition(b"\0")[0]
                continue
            name = long.pop(tarfile.GNUTYPE_LONGNAME, member.name.encode("latin-1"))
            link = long.pop(tarfile.GNUTYPE_LONGLINK, member.linkname.encode("latin-1"))
            yield from self._member(member, name, link)
            if self._file_name is not None:
                break
        self.complete = True

    def _take(self, size: int, use: Callable[[memoryview], object]) -> Reading:
        """Pass on `size` bytes, and skip the padding after them."""
        padded = size + -size % RECORD
        while padded:
            if not self._unread:
                self._unread = memoryview((yield))
            part, self._unread = self._unread[:padded], self._unread[padded:]
            use(part[:size])
            size, padded = max(size - len(part), 0), padded - len(part)

    def _member(self, member: tarfile.TarInfo, name: bytes, link: bytes) -> Reading:
        parts = [part for part in name.split(b"/") if part not in (b"", b".")]
        if name.startswith(b"/") or b".." in parts or not parts:
            raise BadArchiveError(f"{readable(name)!r} is not inside the target")
        if member.type == tarfile.REGTYPE:
            *folders, last = parts if self._file_name is None else [self._file_name]
            yield from self._file(*self._scratch(folders, last), member)
        elif self._file_name is not None or not (member.isdir() or member.issym()):
            raise BadArchiveError(f"{readable(name)!r} is of a kind that was not asked for")
        elif member.isdir():
            descriptor = self._enter(parts)
            self._path[-1] = (parts[-1], descriptor, member.mode & 0o777, member.mtime)
        else:
            folder, partial = self._scratch(parts[:-1], parts[-1])
            os.symlink(link, partial, dir_fd=folder)
            _rename(folder, partial, parts[-1])
            self._arrived.pop()

    def _scratch(self, folders: list[bytes], name: bytes) -> tuple[int, str]:
        folder, partial = self._enter(folders), partial_name()
        self._arrived.append((folders, partial, name))
        return folder, partial

    def _file(self, folder: int, partial: str, member: tarfile.TarInfo) -> Reading:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(partial, flags, 0o600, dir_fd=folder), "wb") as file:
            yield from self._take(member.size, file.write)
            file.flush()
            # A node's set-user-id bits mean nothing here.
            os.chmod(file.fileno(), member.mode & 0o777)
            os.utime(file.fileno(), (member.mtime, member.mtime))

    def _enter(self, folders: list[bytes], *, again: bool = False) -> int:
        """Folders that are entered `again` are there already, and keep their times."""
        while [name for name, *_ in self._path] != folders[: len(self._path)]:
            self._leave()
        parent = self._path[-1][1] if self._path else self._top
        for name in folders[len(self._path) :]:
            if not again:
                with contextlib.suppress(FileNotFoundError):
                    if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
                        os.unlink(name, dir_fd=parent)
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=parent)
            parent = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            status = os.fstat(parent)
            mode = stat.S_IMODE(status.st_mode)
            self._path.append((name, parent, mode, status.st_mtime if again else None))
            if not mode & stat.S_IWUSR:
                os.chmod(parent, mode | stat.S_IWUSR)
        return parent

    def _leave(self) -> None:
        _, descriptor, mode, mtime = self._path.pop()
        try:
            # Someone else's folder may take our files and still keep its mode.
            with contextlib.suppress(PermissionError):
                os.chmod(descriptor, mode)
                if mtime is not None:
                    os.utime(descriptor, (mtime, mtime))
        finally:
            os.close(descriptor)


def _rename(folder: int, partial: str, name: bytes) -> None:
    try:
        os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    except IsADirectoryError:
        os.rmdir(name, dir_fd=folder)
        os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
