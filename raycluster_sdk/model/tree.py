"""What a local source holds, and what a node says of a mount. Data only."""

from __future__ import annotations

import heapq
import stat
import threading
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import attrs

# Files on their way in are kept under names that start like this, and never copied onwards.
PARTIAL = ".raycluster-part-"
_NAMES_KEPT = 10


class Entry(NamedTuple):
    """One file, folder or link. A tuple, because trees have very many."""

    # `./a/b` from the top of the tree, or empty when the tree is a single file.
    name: bytes
    # The kind and the permissions, as in `st_mode`.
    mode: int
    size: int
    mtime_ns: int
    # A file's SHA-256 in hex if the scan hashed it, or a link's target.
    content: bytes = b""
    # Stat data that any later edit is sure to move; None if the file was too fresh to be sure.
    stamp: tuple[int, ...] | None = None


class Turn(threading.Semaphore):
    """Lets one thread read at a time; several would spend most of their time passing the GIL."""

    def __reduce__(self) -> tuple[type[Turn], tuple[()]]:
        return Turn, ()


@attrs.frozen
class FileNames:
    """A set of files, by its size and its first names.

    Attributes:
        count: How many files there are.
        first: Up to ten of their names, relative to the mount's folder and in order.
    """

    count: int = 0
    first: tuple[str, ...] = ()

    @classmethod
    def of(cls, names: Collection[bytes]) -> FileNames:
        """Summarize `names`, such as `./a/b`."""
        first = heapq.nsmallest(_NAMES_KEPT, names)
        return cls(len(names), tuple(name[2:].decode(errors="backslashreplace") for name in first))

    def __add__(self, other: FileNames) -> FileNames:
        first = sorted(self.first + other.first)[:_NAMES_KEPT]
        return FileNames(self.count + other.count, tuple(first))

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        return f"{self.count:,} file{'s' * (self.count != 1)} ({self.listed(_NAMES_KEPT)})"

    def listed(self, limit: int) -> str:
        """Return up to `limit` names. One with a line break or an escape code is quoted."""
        shown = [name if name.isprintable() else repr(name) for name in self.first[:limit]]
        return ", ".join(shown + ["..."] * (self.count > len(shown)))


@attrs.frozen
class Tree:
    """A local file or folder, scanned for a mount or an upload. Trees compare by digest.

    Attributes:
        source: The absolute path on this machine.
        is_dir: Whether the source is a folder.
        digest: A hash of the names, kinds, modes and content. Times do not count.
        size: The total size of the files, in bytes.
        entries: What is not excluded, depth first, each folder before what it holds. The top
            folder is not among them.
        facts: The entries in the form that a node compares, made once for all nodes.
        folder_mode: The permissions of the top folder.
        turn: Held while a block is read for one of the nodes that receive this tree.
        files: The number of files and links, with the first names.
        held: The content by entry name, for files that are in the config and on no disk. Only the
            last part of `source` then has a meaning.
        secrets: The names of the entries that must not outlast their mount.
        exposed_digest: The digest with the secret files' modes as release 0.1 wrote them.
        earlier: The entries of the last few scans of the source by digest, which nodes may hold.
        lacking: Its key in the config, if this caller lacks it. Nodes then keep what they have.
        lists: A cache of what is sent to nodes to describe the tree.
    """

    source: Path = attrs.field(eq=False, repr=False)
    is_dir: bool = attrs.field(eq=False, repr=False)
    digest: str
    size: int = attrs.field(default=0, eq=False, repr=False)
    entries: tuple[Entry, ...] = attrs.field(default=(), eq=False, repr=False)
    facts: bytes = attrs.field(default=b"", eq=False, repr=False)
    folder_mode: int = attrs.field(default=0o755, eq=False, repr=False)
    turn: Turn = attrs.field(factory=Turn, eq=False, repr=False)
    files: FileNames = attrs.field(factory=FileNames, eq=False, repr=False, kw_only=True)
    held: Mapping[bytes, bytes] = attrs.field(factory=dict, eq=False, repr=False, kw_only=True)
    secrets: tuple[bytes, ...] = attrs.field(default=(), eq=False, repr=False, kw_only=True)
    exposed_digest: str = attrs.field(default="", eq=False, repr=False, kw_only=True)
    earlier: Mapping[str, tuple[Entry, ...]] = attrs.field(
        factory=dict, eq=False, repr=False, kw_only=True
    )
    lacking: str = attrs.field(default="", eq=False, repr=False, kw_only=True)
    lists: dict[object, tuple[bytes, str]] = attrs.field(
        factory=dict, eq=False, repr=False, init=False
    )

    def path(self, entry: Entry) -> bytes:
        """Return the path on this machine of an `entry`, which is one of `entries`."""
        return bytes(self.source) + entry.name[1:]


@attrs.frozen(kw_only=True)
class MountChanges:
    """What the next sync of one mount would do on one node. Folders are not counted.

    Attributes:
        added: Files that the node lacks.
        changed: Files that are replaced, and whose content is not the node's own.
        set_aside: The node's own files, which are kept elsewhere before they are replaced.
        deleted: Files that leave the mount, that we created, and that are as we left them.
        kept: The other files that leave the mount. They stay on the node.
    """

    added: FileNames = FileNames()
    changed: FileNames = FileNames()
    set_aside: FileNames = FileNames()
    deleted: FileNames = FileNames()
    kept: FileNames = FileNames()


@attrs.frozen
class MountState:
    """One mount, as a provider finds it on a node.

    Attributes:
        digest: The `Tree.digest` that was last synced in full, or None if there is none.
        drifted: Some of the mounted files that have changed on the node since.
        accepted: Whether setup commands or hooks have changed mounted files, which is not drift.
        ours: Whether we wrote every one of the files.
        touched: Whether files had to be hashed to find that none has drifted. `up` then asks the
            provider for `Step.REFRESH`, which makes later checks quick again.
        changes: What a sync would do. A provider may fill it in when `NodeSpec.observed` is set,
            and the plan then names the files.
    """

    digest: str | None
    drifted: tuple[str, ...] = ()
    accepted: bool = attrs.field(default=False, eq=False, kw_only=True)
    ours: bool = attrs.field(default=False, eq=False, kw_only=True)
    touched: bool = attrs.field(default=False, eq=False, kw_only=True)
    changes: MountChanges | None = attrs.field(default=None, kw_only=True)


def describe(entries: Iterable[Entry]) -> bytes:
    """State each entry in the records that `shapes` and `sums` print on a node."""
    records = []
    for name, mode, size, _, content, _ in entries:
        if stat.S_ISREG(mode):
            records.append(b"F%o %d %s\0%s  %s\0" % (mode & 0o7777, size, name, content, name))
        elif stat.S_ISDIR(mode):
            records.append(b"D%o %s\0" % (mode & 0o7777, name))
        else:
            records.append(b"L %s//%s\0" % (name, content))
    return b"".join(records)
