"""One-off copies: to a node, from a node, and from one node to another. Nothing is deleted."""

from __future__ import annotations

import asyncio
import os
import posixpath
from collections.abc import AsyncGenerator, Iterator, Sequence
from pathlib import Path

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import CommandError, ConfigError
from raycluster_sdk.files.compression import PLAIN, SMALLEST, compressed, uncompressed
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.keeping import keeping_script, read_kept
from raycluster_sdk.files.layout import names_a_folder
from raycluster_sdk.files.ledger import FORMAT
from raycluster_sdk.files.local import BLOCK, explain, off_loop, readable
from raycluster_sdk.files.pack import END_OF_ARCHIVE, UNSTEADY, Changes, Packer, in_blocks
from raycluster_sdk.files.patterns import Excludes
from raycluster_sdk.files.remote import (
    BULK,
    LAST_MEMBER,
    Reply,
    assign,
    partial_name,
    run_transfer,
    scripts,
)
from raycluster_sdk.files.unpack import BadArchiveError, Unpacker
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.tree import PARTIAL, Tree
from raycluster_sdk.runners.platform import require_posix
from raycluster_sdk.runners.streams import Buffer

_RECEIVE = assign(last_member=LAST_MEMBER) + scripts("placing", "inflate", "receive")
_PLACE = 'place "$stage" "$root"\n'
_SYNCED = _RECEIVE + scripts("ledger", "lasting", "comparing", "synced") + _PLACE
_DOWNLOAD = assign(partial=PARTIAL) + scripts("packing", "download")
_SEND = assign(partial=PARTIAL) + scripts("packing", "send")


async def upload(filesystem: RemoteFilesystem, tree: Tree, target: str) -> None:
    """Copy a folder's contents into `target`, or a file to it (into it, if it is a folder)."""
    packer = Packer(filesystem.owner)

    def archive() -> Iterator[bytes]:
        changes = Changes()
        yield from packer.members(tree, tree.entries, b"." if tree.is_dir else b"./file", changes)
        for entry in changes.growing:
            raise ConfigError(f"cannot read {readable(tree.path(entry))}: {UNSTEADY}")
        if changes.gone and not tree.source.exists():
            raise ConfigError(f"{tree.source} was deleted before it could be uploaded")
        yield packer.note(LAST_MEMBER.encode()) + END_OF_ARCHIVE

    settings = assign(
        path=filesystem.resolve(target),
        file="" if tree.is_dir else tree.source.name,
        into="1" * names_a_folder(target),
        folder_mode=f"{tree.folder_mode | 0o700:o}" if tree.is_dir else "",
        identity="",
        run=partial_name(),
    )
    reply = Reply()

    async def conversation() -> AsyncGenerator[bytes]:
        # A small upload does not wait to hear whether the node has gzip.
        with_gzip = tree.size >= SMALLEST and await reply.wait() == b"gzip\0"
        blocks = in_blocks(archive(), tree.turn)
        async for chunk in compressed(blocks, reply.wait) if with_gzip else uncompressed(blocks):
            yield chunk

    script = settings + _RECEIVE + _PLACE
    await run_transfer(
        filesystem, "upload", target, script, reply, conversation(), bulk=tree.size > BULK
    )


async def download(
    filesystem: RemoteFilesystem,
    source: str,
    target: Path,
    *,
    into: bool = False,
    excludes: Sequence[str] = (),
) -> None:
    """Copy a folder's contents into `target`, or a file to it (into it, if it is a folder).

    `excludes` are rsync patterns; what they match is not read.
    """
    # Writing safely needs folder descriptors, and a node's names need not be valid on Windows.
    require_posix("Downloading files")
    path = filesystem.resolve(source)
    receiver = _Download(posixpath.basename(path), target, into)

    async def choose() -> AsyncGenerator[bytes]:
        listing = await receiver.listing.wait()
        yield await off_loop(lambda _: _without(listing, Excludes.from_options(excludes)))

    script = assign(path=path, ask="1" * bool(excludes)) + _DOWNLOAD
    try:
        try:
            await run_transfer(
                filesystem, "download", source, script, receiver, choose(), bulk=True
            )
            await receiver.finish()
        finally:
            await off_loop(lambda _: receiver.close())
    except BadArchiveError as error:
        raise CommandError(filesystem.node, "download", source, 1, f"refused: {error}") from None
    except _LocalError as error:
        raise ConfigError(
            f"cannot download {source} to {target}: {error}. Make room, or choose another target"
        ) from None


async def copy_between(
    source_site: RemoteFilesystem,
    target_site: RemoteFilesystem,
    paths: Sequence[str],
    *,
    state_dir: str,
    kept_dir: str,
) -> tuple[Kept, ...]:
    """Copy each path that exists on one node to the same path on another, through this machine.

    The receiver's own files are set aside in `kept_dir` first, and returned.
    """
    if not paths:
        return ()
    probe = "".join(
        assign(path=source_site.resolve(path))
        + """if [[ -f $path || -d $path ]]; then stat -Lc '%A %a %i %.9Z' -- "$path"; """
        + "else echo; fi\n"
        for path in paths
    )
    found = Buffer()
    await run_transfer(source_site, "looking for synced files", ", ".join(paths), probe, found)
    keeping = assign(state=state_dir, sources="none", format=FORMAT) + keeping_script(kept_dir)
    kept: list[Kept] = []
    for path, line in zip(paths, found.text().splitlines(), strict=True):
        if line:
            kept += await _copy(source_site, target_site, keeping, path, *line.split(" ", 2))
    return tuple(kept)


async def _copy(
    source: RemoteFilesystem,
    target: RemoteFilesystem,
    keeping: str,
    path: str,
    kind: str,
    mode: str,
    identity: str,
) -> list[Kept]:
    step, run, staged = "copying synced files", partial_name(), Reply()
    is_dir = kind.startswith("d")

    async def relay() -> AsyncGenerator[bytes]:
        await staged.wait()
        yield PLAIN
        queue: asyncio.Queue[bytes] = asyncio.Queue(4)
        script = assign(path=source.resolve(path), run=run, owner_there=target.owner or "") + _SEND

        async def send() -> None:
            try:
                await run_transfer(source, step, path, script, queue.put, bulk=True)
            except Exception:
                await queue.put(b"")
                raise
            await queue.put(b"")

        sender = asyncio.create_task(send())
        try:
            while chunk := await queue.get():
                yield chunk
            await sender
        finally:
            await cancel(sender)
        yield Packer(target.owner).note(LAST_MEMBER.encode()) + END_OF_ARCHIVE

    settings = assign(
        path=target.resolve(path),
        file="" if is_dir else posixpath.basename(source.resolve(path)),
        into="",
        folder_mode=f"{int(mode, 8) & 0o777 | 0o700:o}" if is_dir else "",
        identity=identity,
        target=path,
        run=run,
    )
    await run_transfer(target, step, path, settings + keeping + _SYNCED, staged, relay(), bulk=True)
    return list(read_kept(target.node, staged.rest))


class _LocalError(Exception):
    """This machine's `OSError`, which a runner would take for a broken link."""


class _Download:
    """The sink for `_DOWNLOAD`: a letter for the kind, perhaps a listing, then the archive."""

    def __init__(self, name: str, target: Path, into: bool) -> None:
        self.listing = Reply()
        self._name, self._target, self._into = name, target, into
        self._kind = b""
        self._pending = bytearray()
        self._unpacker: Unpacker | None = None

    async def __call__(self, chunk: bytes) -> None:
        if not self._kind:
            self._kind, chunk = chunk[:1], chunk[1:]
        if self._kind == b"l" and self.listing.first is None:
            await self.listing(chunk)
            return
        self._pending += chunk
        if len(self._pending) >= BLOCK:
            await off_loop(lambda _: self._write())

    async def finish(self) -> None:
        if not await off_loop(lambda _: self._write(last=True)):
            raise BadArchiveError("the archive ends early")

    def close(self) -> None:
        if self._unpacker is not None:
            self._unpacker.close()

    def _write(self, *, last: bool = False) -> bool:
        chunk, self._pending = bytes(self._pending), bytearray()
        try:
            self._unpacker = self._unpacker or self._open()
            self._unpacker.feed(chunk)
            if last and self._unpacker.complete:
                self._unpacker.commit()
        except OSError as error:
            raise _LocalError(explain(error, self._target)) from None
        return self._unpacker.complete

    def _open(self) -> Unpacker:
        if self._kind != b"f":
            return Unpacker(self._target, None)
        if self._into or self._target.is_dir():
            return Unpacker(self._target, os.fsencode(self._name))
        return Unpacker(self._target.parent, os.fsencode(self._target.name))


def _without(listing: bytes, excludes: Excludes) -> bytes:
    """Filter records such as `d./a`, where each folder comes just before what it holds."""
    kept, skipped = [], b"\0"
    for record in listing.split(b"\0")[:-1]:
        name = record[1:]
        if name.startswith(skipped):
            continue
        if excludes.match(name, record.startswith(b"d")):
            skipped = name + b"/"
        else:
            kept.append(name + b"\0")
    return b"".join(kept)
