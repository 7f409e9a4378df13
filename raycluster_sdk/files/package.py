"""A job's working directory as the zip archive that Ray unpacks on each node."""

from __future__ import annotations

import hashlib
import heapq
import io
import os
import stat
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from raycluster_sdk.errors import JobError
from raycluster_sdk.files.local import (
    BLOCK,
    Stop,
    explain,
    hash_file,
    off_loop,
    open_regular,
    readable,
)
from raycluster_sdk.files.patterns import decode_patterns

MIB = 1024 * 1024
# What Ray leaves out by default. A pattern such as `!venv` brings one back.
_DEFAULT_EXCLUDES = (".git", ".venv", "venv", "__pycache__")
_IGNORE_FILES = (".gitignore", ".rayignore")
# A member's two headers, without its name in each.
_MEMBER_OVERHEAD = 76
_ZIP_YEARS = ((1980, 1, 1, 0, 0, 0), (2107, 12, 31, 0, 0, 0))


class _Member(NamedTuple):
    # A folder's name ends in a slash.
    name: str
    mode: int
    size: int
    mtime: float
    sha256: bytes = b""


@attrs.frozen
class Package:
    """`name` follows from the content, so Ray's nodes can cache by it."""

    name: str
    _folder: Path = attrs.field(eq=False)
    _members: tuple[_Member, ...] = attrs.field(eq=False, repr=False)
    # What each name in the archive begins with.
    _prefix: str = ""

    async def zip(self) -> bytes:
        """Build the archive, or raise `JobError` if the files no longer match the name."""
        try:
            return await off_loop(self._zip)
        except OSError as error:
            raise _unreadable(error, self._folder) from None

    def _zip(self, stop: Stop) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for member in self._members:
                stop.check()
                date = min(max(time.localtime(member.mtime)[:6], _ZIP_YEARS[0]), _ZIP_YEARS[1])
                info = zipfile.ZipInfo(self._prefix + member.name, date)
                info.external_attr = member.mode << 16
                with archive.open(info, "w") as packed:
                    for block in self._read(member) if member.sha256 else ():
                        stop.check()
                        packed.write(block)
        return buffer.getvalue()

    def _read(self, member: _Member) -> Iterator[bytes]:
        path, digest, left = self._folder / member.name, hashlib.sha256(), member.size
        with open(open_regular(os.fsencode(path))[0], "rb", buffering=0) as file:
            while block := file.read(min(left, BLOCK)):
                digest.update(block)
                left -= len(block)
                yield block
        if digest.hexdigest().encode() != member.sha256:
            raise JobError(f"{path} changed while it was being packed; submit again, or exclude it")


async def build_package(
    folder: Path, excludes: Sequence[str] = (), limit: int = 100 * MIB, *, prefix: str = ""
) -> Package:
    """Choose and hash the files. As in Ray, links are followed and dangling ones left out."""

    def build(stop: Stop) -> Package:
        top = folder.absolute()
        if not stat.S_ISDIR(top.stat().st_mode):
            raise JobError(f"working_dir {folder} is not a folder")
        rules = [_Ignore("", [*_DEFAULT_EXCLUDES, *excludes], "excludes")]
        members = list(_walk(top, "", rules, frozenset(), stop))
        _check_size(folder, members, limit)
        digest = hashlib.sha1(prefix.encode(), usedforsecurity=False)
        for index, member in enumerate(members):
            if stat.S_ISREG(member.mode):
                sha256, size, _ = hash_file(os.fsencode(top / member.name), stop)
                member = members[index] = member._replace(sha256=sha256, size=size)
            digest.update(b"%s\0%o %s\0" % (member.name.encode(), member.mode, member.sha256))
        return Package(f"_ray_pkg_{digest.hexdigest()}.zip", top, tuple(members), prefix)

    try:
        return await off_loop(build)
    except OSError as error:
        raise _unreadable(error, folder) from None


class _Ignore:
    """One list of gitignore patterns. As in Ray, no list overrules another."""

    def __init__(self, prefix: str, lines: Iterable[str], origin: object) -> None:
        import pathspec

        self._prefix = prefix
        try:
            self._spec = pathspec.GitIgnoreSpec.from_lines(lines)
        except ValueError as error:
            raise JobError(f"{origin}: {error}. Correct or remove the pattern") from None
        self._has_exceptions = any(pattern.include is False for pattern in self._spec.patterns)

    def match(self, name: str, is_dir: bool) -> bool:
        # Unlike git, Ray lets `!data/keep` reach into a folder excluded as `data/`.
        slash = "/" if is_dir and not self._has_exceptions else ""
        return self._spec.match_file(name.removeprefix(self._prefix) + slash)


def _walk(
    top: Path, prefix: str, rules: list[_Ignore], above: frozenset[tuple[int, int]], stop: Stop
) -> Iterator[_Member]:
    folder = top / prefix
    status = folder.stat()
    identity = (status.st_dev, status.st_ino)
    if identity in above:
        return  # A link back up would never end.
    for file in (folder / name for name in _IGNORE_FILES):
        if file.is_file():
            lines = decode_patterns(file.read_bytes()).splitlines()
            rules = [*rules, _Ignore(prefix, lines, file)]
    with os.scandir(folder) as listing:
        children = sorted(listing, key=lambda child: child.name)
    if prefix and not children and not any(rule.match(prefix, False) for rule in rules):
        yield _Member(_checked(prefix), status.st_mode, 0, status.st_mtime)
    for child in children:
        stop.check()
        name, is_dir = prefix + child.name, os.path.isdir(child)
        if any(rule.match(name, is_dir) for rule in rules):
            continue
        if is_dir:
            yield from _walk(top, name + "/", rules, above | {identity}, stop)
        elif os.path.isfile(child):
            status = child.stat()
            yield _Member(_checked(name), status.st_mode, status.st_size, status.st_mtime)


def _checked(name: str) -> str:
    try:
        name.encode()
    except UnicodeEncodeError:
        raise JobError(
            f"working_dir: the name {readable(os.fsencode(name))} is not UTF-8, which a zip "
            "archive needs. Rename or exclude it"
        ) from None
    return name


def _check_size(folder: Path, members: Sequence[_Member], limit: int) -> None:
    total = sum(each.size + _MEMBER_OVERHEAD + 2 * len(each.name.encode()) for each in members)
    if total > limit:
        largest = heapq.nlargest(5, members, key=lambda member: member.size)
        lines = "".join(f"\n  {member.size / MIB:8.1f} MiB  {member.name}" for member in largest)
        raise JobError(
            f"working_dir {folder} holds {total / MIB:.1f} MiB in {len(members)} files, over Ray's "
            f"limit of {limit / MIB:g} MiB. List what the job does not need in `excludes` or "
            f".rayignore, or use file_mounts for it. The largest files:{lines}"
        )


def _unreadable(error: OSError, folder: Path) -> JobError:
    return JobError(
        f"working_dir: cannot read {explain(error, folder)}. Correct the path or its "
        "permissions, or exclude it"
    )
