"""The fake provider's model of file mounts, with the rules of the real ones."""

from __future__ import annotations

import collections
import hashlib
import os
import posixpath
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import attrs

from raycluster_sdk.model.spec import Mount
from raycluster_sdk.model.tree import FileNames, MountChanges, MountState


class _File(NamedTuple):
    target: str
    name: bytes
    # A hash, or a link's target. Mounted content is not held in memory.
    content: bytes
    mode: int
    source: bytes
    held: bytes | None
    secret: bool


@attrs.define
class FakeMounts:
    """One node's mounts. The node's own files, passed as `own`, lie over the mounted ones."""

    # Makes a path on the node absolute.
    _absolute: Callable[[str], str]
    _digests: dict[str, str] = attrs.field(factory=dict)
    _placed: dict[str, _File] = attrs.field(factory=dict)
    _created: set[str] = attrs.field(factory=set)

    def copy(self) -> FakeMounts:
        return FakeMounts(self._absolute, {**self._digests}, {**self._placed}, {*self._created})

    def become(self, other: FakeMounts) -> None:
        self._digests, self._placed, self._created = other._digests, other._placed, other._created

    def check(self, own: Mapping[str, bytes]) -> dict[str, MountState]:
        drifted = collections.defaultdict(list)
        for path, content in own.items():
            if (file := self._placed.get(path)) and _hash(content) != file.content:
                drifted[file.target].append(file.name)
        return {
            target: MountState(digest, FileNames.of(drifted[target]).first)
            for target, digest in self._digests.items()
        }

    def preview(
        self, mounts: Mapping[str, Mount], own: Mapping[str, bytes]
    ) -> dict[str, MountState]:
        names: dict[str, dict[str, list[bytes]]] = {each: {} for each in (*self._digests, *mounts)}
        for _, file, fate in self._fates(self._files(mounts, own), own):
            names[file.target].setdefault(fate, []).append(file.name)
        found = self.check(own)
        return {
            target: attrs.evolve(
                found.get(target, MountState(None)),
                changes=MountChanges(**{fate: FileNames.of(each) for fate, each in fates.items()}),
            )
            for target, fates in names.items()
        }

    def sync(
        self, mounts: Mapping[str, Mount], own: dict[str, bytes]
    ) -> dict[str, dict[str, bytes]]:
        """Return the files that must be set aside, by target and path."""
        wanted, aside = self._files(mounts, own), dict[str, dict[str, bytes]]()
        for path, file, fate in self._fates(wanted, own):
            if file.target in mounts and mounts[file.target].tree.lacking:
                continue
            if fate == "set_aside":
                aside.setdefault(file.target, {})[path] = own[path]
            if fate == "added":
                self._created.add(path)
            elif fate == "deleted" or (fate != "kept" and path in self._created):
                own.pop(path, None)
            elif fate != "kept" and path in own:
                own[path] = _read(file)
        self._created &= wanted.keys()
        self._placed = wanted
        self._digests = {
            target: self._digests[target] if mount.tree.lacking else mount.tree.digest
            for target, mount in mounts.items()
        }
        return aside

    def delete_secrets(self, own: dict[str, bytes]) -> None:
        for path, file in self._placed.items():
            if file.secret:
                own.pop(path, None)

    def _fates(
        self, wanted: Mapping[str, _File], own: Mapping[str, bytes]
    ) -> list[tuple[str, _File, str]]:
        """Each path that a sync touches or leaves behind, with its field of `MountChanges`."""
        fates = []
        for path, file in {**self._placed, **wanted}.items():
            old = self._placed.get(path)
            there = _hash(own[path]) if path in own else old and old.content
            intact = old is not None and (there == old.content or old.secret)
            if path not in wanted:
                goes = file.secret or (intact and path in self._created)
                fates.append((path, file, "deleted" if goes else "kept"))
            elif there is None:
                fates.append((path, file, "added"))
            elif there != file.content or (old and old.mode != file.mode):
                fates.append(
                    (path, file, "changed" if intact or there == file.content else "set_aside")
                )
        return fates

    def _files(self, mounts: Mapping[str, Mount], own: Mapping[str, bytes]) -> dict[str, _File]:
        """By absolute path. The innermost mount wins."""
        lacking = {target for target, mount in mounts.items() if mount.tree.lacking}
        files = {path: file for path, file in self._placed.items() if file.target in lacking}
        for target in sorted(mounts, key=self._absolute):
            tree, top = mounts[target].tree, self._absolute(target)
            name = b"./" + os.fsencode(tree.source.name)
            into = target.endswith(("/", "~")) or any(each.startswith(top + "/") for each in own)
            if not (tree.is_dir or into):
                top, name = posixpath.dirname(top), b"./" + os.fsencode(posixpath.basename(top))
            for entry in tree.entries:
                if not stat.S_ISDIR(entry.mode):
                    file = _File(
                        target,
                        entry.name or name,
                        entry.content,
                        entry.mode,
                        tree.path(entry),
                        tree.held.get(entry.name),
                        entry.name in tree.secrets,
                    )
                    files[top.rstrip("/") + os.fsdecode(file.name[1:])] = file
        return files


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _read(file: _File) -> bytes:
    return Path(os.fsdecode(file.source)).read_bytes() if file.held is None else file.held
