"""One filtered walk of a local source, which drives both hashing and transfer."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import attrs

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.files.local import (
    Stop,
    explain,
    hash_file,
    link_target,
    mode_of,
    off_loop,
    open_regular,
    stamp_of,
)
from raycluster_sdk.files.patterns import Excludes
from raycluster_sdk.model.tree import PARTIAL, Entry, FileNames, Tree, describe

# A file can change again without its times moving until the file system's clock has ticked.
_FINE_TICK_NS = 50_000_000
_COARSE_TICK_NS = 3_000_000_000
_PARTIAL = PARTIAL.encode()
# Scans share the entries that have not changed, so each costs little.
_SCANS_KEPT = 4


class Scanner:
    """Scans sources, and reads a file again only if it may have changed since the last scan."""

    def __init__(self) -> None:
        # For each source, the entries of its last scans by digest, the newest last.
        self._scans: dict[Hashable, dict[str, tuple[Entry, ...]]] = {}
        # Threads that walk side by side only fight over the GIL.
        self._turn = asyncio.Lock()

    async def scan(
        self,
        source: Path,
        excludes: Sequence[str] = (),
        filter_names: Sequence[str] = (),
        *,
        hashed: bool = True,
    ) -> Tree:
        """`excludes` are rsync patterns; `filter_names` name files of them, in any folder.

        Unless `hashed`, no file is read: the tree will do for an upload, but not for a mount.
        """
        key = (source, tuple(excludes), tuple(filter_names))

        def work(stop: Stop) -> Tree:
            scans = self._scans.get(key, {})
            last = next(reversed(scans.values()), ())
            known = {entry.name: entry for entry in last} if hashed else None
            walk = _Walk(source.absolute(), filter_names, known, stop)
            tree = walk.run(Excludes.from_options(excludes))
            if not hashed:
                return tree
            others = [each for each in scans.items() if each[0] != tree.digest]
            earlier = dict(others[-_SCANS_KEPT:])
            self._scans[key] = {**earlier, tree.digest: tree.entries}
            return attrs.evolve(tree, earlier=earlier)

        try:
            async with self._turn:
                return await off_loop(work)
        except OSError as error:
            raise ConfigError(
                f"cannot read {explain(error, source)}. Correct the path or its permissions, "
                "or exclude it"
            ) from None
        except ValueError as error:
            raise ConfigError(f"cannot read {str(source)!r}: {error}") from None


def _is_unchanged(known: Entry, status: os.stat_result) -> bool:
    return known.stamp == stamp_of(status) and known.mode == mode_of(status)


class _Walk:
    """Hashes the files that are not as `known`, or none at all if that is None."""

    def __init__(
        self,
        source: Path,
        filter_names: Sequence[str],
        known: dict[bytes, Entry] | None,
        stop: Stop,
    ) -> None:
        self._source = source
        self._top = os.fsencode(source)
        self._filter_names = [os.fsencode(name) for name in filter_names]
        self._known = known
        self._stop = stop

    def run(self, excludes: Excludes) -> Tree:
        status = os.stat(self._top)
        is_dir = stat.S_ISDIR(status.st_mode)
        if is_dir:
            entries = tuple(self._descend(excludes))
        elif stat.S_ISREG(status.st_mode):
            known = (self._known or {}).get(b"")
            same = known is not None and _is_unchanged(known, status)
            entries = (known if known and same else self._file(b"", self._top),)
        else:
            raise ConfigError(f"{self._source} is neither a file nor a folder; name one that is")
        facts = describe(entries)
        digest = hashlib.sha256(facts).hexdigest()
        size = sum(entry.size for entry in entries)
        own_name = b"./" + os.fsencode(self._source.name)
        files = FileNames.of([e.name or own_name for e in entries if not stat.S_ISDIR(e.mode)])
        mode = mode_of(status) & 0o777
        return Tree(self._source, is_dir, digest, size, entries, facts, mode, files=files)

    def _descend(self, excludes: Excludes) -> Iterator[Entry]:
        pending = [self._children(b".", excludes)]
        while pending:
            children, rules = pending[-1]
            for entry in children:
                if not stat.S_ISDIR(entry.mode):
                    yield entry
                    continue
                with contextlib.suppress(FileNotFoundError):
                    pending.append(self._children(entry.name, rules))
                    yield entry
                    break
            else:
                pending.pop()

    def _children(self, folder: bytes, excludes: Excludes) -> tuple[Iterator[Entry], Excludes]:
        path = self._top + folder[1:]
        for filter_name in self._filter_names:
            try:
                descriptor, _ = open_regular(os.path.join(path, filter_name))
            except (FileNotFoundError, NotADirectoryError):
                continue
            with open(descriptor, "rb") as file:
                excludes = excludes.with_file(folder, file.read())
        entries, prefix, known = {}, folder + b"/", self._known or {}
        with os.scandir(path) as children:
            self._stop.check()
            for child in children:
                name = prefix + child.name
                if excludes and excludes.match(name, child.is_dir(follow_symlinks=False)):
                    continue
                try:
                    entry = known.get(name)
                    if entry is None or not _is_unchanged(entry, os.lstat(child.path)):
                        entry = self._entry(name, child)
                except FileNotFoundError:
                    continue  # Editors' scratch files come and go.
                if entry:
                    entries[name] = entry
        return map(entries.__getitem__, sorted(entries)), excludes

    def _entry(self, name: bytes, child: os.DirEntry[bytes]) -> Entry | None:
        self._stop.check()
        if child.name.startswith(_PARTIAL):
            return None
        if child.is_file(follow_symlinks=False):
            return self._file(name, child.path)
        status = child.stat(follow_symlinks=False)
        if stat.S_ISDIR(status.st_mode):
            return Entry(name, mode_of(status), 0, status.st_mtime_ns)
        if stat.S_ISLNK(status.st_mode):
            return Entry(name, stat.S_IFLNK | 0o777, 0, status.st_mtime_ns, link_target(child.path))
        return None

    def _file(self, name: bytes, path: bytes) -> Entry:
        if self._known is None:
            status = os.stat(path)
            return Entry(name, mode_of(status), status.st_size, status.st_mtime_ns)
        started = time.time_ns()
        content, size, status = hash_file(path, self._stop)
        tick = _FINE_TICK_NS if status.st_ctime_ns % 10_000_000 else _COARSE_TICK_NS
        stamp = stamp_of(status) if status.st_ctime_ns < started - tick else None
        return Entry(name, mode_of(status), size, status.st_mtime_ns, content, stamp)
