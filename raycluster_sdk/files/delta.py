"""From a node's answer, what to send for one mount and which names become ours to delete."""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

import attrs

from raycluster_sdk.files.layout import ancestors
from raycluster_sdk.files.local import Stop, hash_file
from raycluster_sdk.model.tree import Entry, Tree


class _Found(NamedTuple):
    """From a record of `stamps`."""

    mode: int
    inode: int
    ctime: bytes
    mtime: int


@attrs.define
class Delta:
    # A single file's name on the node, as `./name`.
    file_name: bytes
    # What differs, with the folders above it.
    send: list[Entry] = attrs.Factory(list)
    claimed: set[bytes] = attrs.Factory(set)
    # Entries that are no longer as they were scanned.
    changed: list[Entry] = attrs.Factory(list)


def read_delta(tree: Tree, answer: bytes, stop: Stop) -> Delta:
    file_name, *records = answer.split(b"\0")
    needed, found = set(), {}
    for record in records:
        stamp, _, name = record.partition(b"./")
        if stamp:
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
            # The same content with the source's time is a copy from an earlier life of the
            # cluster, or from a host that shares the folder. Anything else is not ours.
            copied = there and not is_dir and there.mtime == entry.mtime_ns // 1_000_000_000
            if there and copied and not _is_source(tree, entry, there):
                delta.claimed.update([name], ancestors(name))
            continue
        if there and not is_dir and _is_source(tree, entry, there):
            if not _is_as_scanned(tree, entry, stop):
                delta.changed.append(entry)
            continue
        if there and is_dir and stat.S_ISLNK(there.mode):
            # The node looked through this link, which is about to go.
            behind_link = name + b"/"
        if not (there and is_dir and stat.S_ISDIR(there.mode)):
            delta.claimed.add(name)
        sending.add(entry.name)
        for folder in ancestors(name):
            if folder in sending:
                break
            sending.add(folder)
    delta.send = [entry for entry in tree.entries if entry.name in sending]
    return delta


def _is_source(tree: Tree, entry: Entry, there: _Found) -> bool:
    """Whether the node sees the user's own file, on this machine or through a shared home."""
    try:
        status = os.stat(tree.path(entry), follow_symlinks=not tree.is_dir)
    except OSError:
        return False
    ctime = b"%d.%09d" % divmod(status.st_ctime_ns, 1_000_000_000)
    return (there.inode, there.ctime) == (status.st_ino, ctime)


def _is_as_scanned(tree: Tree, entry: Entry, stop: Stop) -> bool:
    try:
        if stat.S_ISLNK(entry.mode):
            return os.readlink(tree.path(entry)) == entry.content
        content, _, status = hash_file(tree.path(entry), stop)
    except OSError:
        return False
    return (content, status.st_mode) == (entry.content, entry.mode)
