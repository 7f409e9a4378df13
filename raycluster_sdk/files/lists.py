"""A mount's lists of facts and names, in the shortest form that a node can read.

They take over 100 bytes for each file, and a node mostly holds nearly the same ones already.
`read_list` in scripts/comparing.sh takes each of these, and asks again if it cannot:

    plain SIZE\n or gzip SIZE\n, and the sorted list
    patch SIZE SIZE SHA256\n, the records that leave the held list, and those that join it
"""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from raycluster_sdk.files.compression import SMALLEST
from raycluster_sdk.model.tree import Entry, MountState, Tree, describe

AGAIN = b"again\0"


class Lists(NamedTuple):
    stream: bytes
    # The digest of the names.
    listing: str


def lists_for(tree: Tree, found: MountState | None, *, plain: bool) -> Lists:
    """For a node whose mount a check has `found`. Alike nodes share the work."""
    if not tree.is_dir:
        # The node makes those of a single file, which it names.
        return Lists(b"plain 0\n" * 2, _digest(b""))
    held = found.digest if found and not found.accepted else None
    base = None if plain else tree.entries if held == tree.digest else tree.earlier.get(held or "")
    key = plain, held if base else None
    with tree.turn:
        if key not in tree.lists:
            tree.lists[key] = _encode(tree, base, plain)
        return Lists(*tree.lists[key])


def records(names: Iterable[bytes]) -> bytes:
    """A list as the node keeps it."""
    return b"\0".join([*sorted(names), b""])


def _encode(tree: Tree, base: tuple[Entry, ...] | None, plain: bool) -> Lists:
    facts = records(tree.facts.split(b"\0")[:-1])
    names = records(entry.name for entry in tree.entries)
    if base:
        old, new = set(base), set(tree.entries)
        gone, come = old - new, new - old
        stream = _patch(describe(gone).split(b"\0"), describe(come).split(b"\0"), facts)
        stream += _patch([each.name for each in gone], [each.name for each in come], names)
        # Past this, the compressed whole is shorter.
        if len(stream) <= len(facts) // 3:
            return Lists(stream, _digest(names))
    return Lists(_whole(facts, plain) + _whole(names, plain), _digest(names))


def _patch(before: list[bytes], after: list[bytes], whole: bytes) -> bytes:
    gone, come = records(set(before) - set(after)), records(set(after) - set(before))
    return b"patch %d %d %s\n%s%s" % (len(gone), len(come), _digest(whole).encode(), gone, come)


def _whole(data: bytes, plain: bool) -> bytes:
    if plain or len(data) < SMALLEST:
        return b"plain %d\n%s" % (len(data), data)
    packed = zlib.compress(data, 1, wbits=31)
    return b"gzip %d\n%s" % (len(packed), packed)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
