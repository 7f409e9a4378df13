"""From a node's answer, what to send for one mount and which files that creates."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from raycluster_sdk.files.layout import ancestors
from raycluster_sdk.files.local import Stop, hash_file, link_target, mode_of
from raycluster_sdk.files.pack import Changes
from raycluster_sdk.model.tree import Entry, Tree


class _Found(NamedTuple):
    """From a record of `stamps`."""

    mode: int
    inode: int
    ctime: bytes
    mtime: int


@attrs.define
class Delta:
    """How one mount on one node differs from its source."""

    # A single file's name on the node, as `./name`.
    file_name: bytes
    # What differs, with the folders above it.
    send: list[Entry] = attrs.Factory(list)
    # The names that are not on the node, and those where sending replaces something else.
    created: set[bytes] = attrs.Factory(set)
    replaced: set[bytes] = attrs.Factory(set)
    # What a host that shares the folder has already sent.
    copied: list[Entry] = attrs.Factory(list)
    # Files that the node shares with this machine, and that are no longer as they were scanned.
    stale: list[Entry] = attrs.Factory(list)
    # The same for those in `send`.
    changes: Changes = attrs.Factory(Changes)
    # Whether `send` has come from another host already.
    staged: bool = False


def read_delta(tree: Tree, answer: bytes, stop: Stop) -> Delta:
    """Read what `compare` in scripts/comparing.sh printed."""
    file_name, *records = answer.split(b"\0")
    needed, copies, found = set(), set(), {}
    for record in records:
        stamp, _, name = record.partition(b"./")
        if stamp == b"copy":
            copies.add(b"./" + name)
        elif stamp:
            _, mode, inode, ctime, mtime, _ = stamp.split()
            found[b"./" + name] = _Found(int(mode, 16), int(inode), ctime, int(mtime))
        else:
            needed.add(record)

    delta = Delta(file_name)
    sending: set[bytes] = set()
    behind_link = b"\0"
    for entry in tree.entries:
        name = entry.name or file_name
        there = found.get(name)
        if not (there or name in needed or name.startswith(behind_link)):
            continue
        is_dir = stat.S_ISDIR(entry.mode)
        if name.startswith(behind_link):
            there = None
        elif name not in needed:
            if name in copies and there and there.mtime == entry.mtime_ns // 1_000_000_000:
                delta.copied.append(entry)
            continue
        if there and not is_dir and _is_source(tree, entry, there):
            if not _is_as_scanned(tree, entry, stop):
                delta.stale.append(entry)
            continue
        if there and is_dir and stat.S_ISLNK(there.mode):
            # The node looked through this link, which is about to go.
            behind_link = name + b"/"
        if not there:
            delta.created.add(name)
        elif not (is_dir and stat.S_ISDIR(there.mode)):
            delta.replaced.add(name)
        sending.add(entry.name)
        for folder in ancestors(name):
            if folder in sending:
                break
            sending.add(folder)
    delta.send = [entry for entry in tree.entries if entry.name in sending]
    return delta


def source_identities(trees: Iterable[Tree]) -> str:
    """An expression for the inode and change time by which a node knows each source itself."""
    found = ["none"]
    for tree in trees:
        with contextlib.suppress(OSError):
            status = os.stat(tree.source)
            found.append(f"{status.st_ino} {_ctime(status).decode()}")
    return "|".join(found)


def _ctime(status: os.stat_result) -> bytes:
    return b"%d.%09d" % divmod(status.st_ctime_ns, 1_000_000_000)


def _is_source(tree: Tree, entry: Entry, there: _Found) -> bool:
    """Whether the node sees the user's own file, on this machine or through a shared home."""
    try:
        status = os.stat(tree.path(entry), follow_symlinks=not tree.is_dir)
    except OSError:
        return False
    return (there.inode, there.ctime) == (status.st_ino, _ctime(status))


def _is_as_scanned(tree: Tree, entry: Entry, stop: Stop) -> bool:
    try:
        if stat.S_ISLNK(entry.mode):
            return link_target(tree.path(entry)) == entry.content
        content, _, status = hash_file(tree.path(entry), stop)
    except OSError:
        return False
    return (content, mode_of(status)) == (entry.content, entry.mode)
