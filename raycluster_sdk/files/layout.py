"""Which mount supplies each path when targets overlap: the innermost, and of equals the last."""

from __future__ import annotations

import hashlib
import os
import posixpath
import stat
from collections.abc import Iterator, Mapping

import attrs

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.model.tree import Entry, Tree, describe


@attrs.frozen
class Placement:
    target: str
    path: str
    tree: Tree
    # A single file goes into the folder at `path`, whatever the node has there.
    into: bool
    # Another mount's folder holds this one.
    nested: bool = False

    @property
    def key(self) -> str:
        """The name of its folder in the ledger."""
        return "mount-" + short_hash(self.target, str(self.tree.is_dir))

    def paths(self) -> Iterator[tuple[bytes, Entry]]:
        top = _encode(self.path.rstrip("/"))
        if self.into and not self.tree.is_dir:
            top += b"/" + os.fsencode(self.tree.source.name)
        return ((top + entry.name[1:], entry) for entry in self.tree.entries)


def arrange(filesystem: RemoteFilesystem, trees: Mapping[str, Tree]) -> list[Placement]:
    """Return the mounts outermost first, each without what a later one supplies."""
    mounts = [
        Placement(target, filesystem.resolve(target), tree, names_a_folder(target))
        for target, tree in trees.items()
    ]
    mounts.sort(key=lambda mount: (mount.path, not mount.tree.is_dir))
    for later in range(len(mounts)):
        for earlier in range(later):
            outer, inner = mounts[earlier], mounts[later]
            if outer.tree.is_dir and posixpath.commonpath([outer.path, inner.path]) == outer.path:
                mounts[earlier], mounts[later] = _nest(outer, inner)
    _refuse_clashes(mounts)
    return mounts


def short_hash(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()[:16]


def names_a_folder(target: str) -> bool:
    return target == "~" or target.rpartition("/")[2] in ("", ".", "..")


def ancestors(name: bytes) -> Iterator[bytes]:
    """The folders above `name`, innermost first, short of the top."""
    while (name := name.rpartition(b"/")[0]) not in (b"", b"."):
        yield name


def _refuse_clashes(mounts: list[Placement]) -> None:
    targets: dict[bytes, str] = {}
    for mount in mounts:
        for path, _ in () if mount.tree.is_dir else mount.paths():
            if (other := targets.setdefault(path, mount.target)) != mount.target:
                raise ConfigError(
                    f"file_mounts: {other} and {mount.target} put two files at one path; keep one"
                )


def _nest(outer: Placement, inner: Placement) -> tuple[Placement, Placement]:
    top = _encode(inner.path)
    into = inner.into or inner.path == outer.path
    into = into or any(path == top and stat.S_ISDIR(entry.mode) for path, entry in outer.paths())
    inner = attrs.evolve(inner, into=into, nested=True)
    supplied = dict(inner.paths())
    folders = set(ancestors(top + b"/." if inner.tree.is_dir or into else top))
    kept: list[Entry] = []
    dropped = b"\0"
    for path, entry in outer.paths():
        rival, is_dir = supplied.get(path), stat.S_ISDIR(entry.mode)
        if path.startswith(dropped):
            continue
        if rival and is_dir and stat.S_ISDIR(rival.mode):
            kept.append(entry._replace(mode=rival.mode))
        elif rival or (path in folders and not is_dir):
            dropped = path + b"/"
        else:
            kept.append(entry)
    tree = attrs.evolve(outer.tree, entries=tuple(kept), facts=describe(kept), earlier={})
    return attrs.evolve(outer, tree=tree), inner


def _encode(path: str) -> bytes:
    return path.encode(errors="surrogateescape")
