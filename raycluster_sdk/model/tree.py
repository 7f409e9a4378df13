"""What a local source holds, and what a node says of a mount. Data only."""

from __future__ import annotations

import stat
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import attrs

# Files on their way in are kept under names that start like this, and never copied onwards.
PARTIAL = ".raycluster-part-"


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
    """Threads that read small files side by side spend most of their time passing the GIL."""

    def __reduce__(self) -> tuple[type[Turn], tuple[()]]:
        return Turn, ()


@attrs.frozen
class Tree:
    """A scanned file or folder. `digest` covers names, kinds, modes and content, but not times."""

    source: Path = attrs.field(eq=False, repr=False)
    is_dir: bool = attrs.field(eq=False, repr=False)
    digest: str
    size: int = attrs.field(default=0, eq=False, repr=False)
    # Depth first, each folder before what it holds. The top folder is not among them.
    entries: tuple[Entry, ...] = attrs.field(default=(), eq=False, repr=False)
    # `describe(entries)`, made once for all nodes.
    facts: bytes = attrs.field(default=b"", eq=False, repr=False)
    folder_mode: int = attrs.field(default=0o755, eq=False, repr=False)
    # Taken to read a block for one of the nodes that receive this tree.
    turn: Turn = attrs.field(factory=Turn, eq=False, repr=False)

    def path(self, entry: Entry) -> bytes:
        return bytes(self.source) + entry.name[1:]


@attrs.frozen
class MountState:
    """The digest last synced in full, if any, and some of our files that have changed since."""

    digest: str | None
    drifted: tuple[str, ...] = ()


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
