"""The rules of `shared_storage`, which is a folder or a URI."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from urllib.parse import unquote

from raycluster_sdk.config.findings import Finding, KeyPath
from raycluster_sdk.config.model import ClusterConfig, HeadConfig, WorkerGroup
from raycluster_sdk.config.redaction import suggests_secret
from raycluster_sdk.config.scalars import UNFILLED, is_placeholder

STORAGE_VARIABLE = "RAY_SHARED_STORAGE"
_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://.+")


def normalized(storage: str | None) -> str | None:
    """A folder is the same however its slashes are written."""
    return folder_of(storage) or storage


def folder_of(storage: str | None) -> str | None:
    """None for a URI."""
    return _absolute(storage) if storage and storage.startswith("/") else None


def is_uri(storage: str) -> bool:
    return _URI.fullmatch(storage) is not None


def check_storage(storage: str) -> Iterator[str]:
    uri = _URI.fullmatch(storage)
    if re.search("[\x00-\x1f\x7f]", storage):
        yield "cannot hold a line break or another control character"
    elif uri and uri[1].lower() in ("file", "local"):
        yield "write a folder as its path alone, such as /mnt/team/ray"
    elif re.search(r"(?:^|/)\$(?:[A-Z_]+|\{\w+\})(?:/|$)", storage):
        yield "nothing is substituted; write the variable's value"
    elif not (uri or storage.startswith("/")):
        yield (
            UNFILLED
            if is_placeholder(storage)
            else "must be a folder's full path, which is the same on every host, such as"
            " /mnt/team/ray; or a URI, such as s3://bucket/ray"
        )
    elif folder_of(storage) == "/":
        yield "must be a folder below /"


def storage_clashes(config: ClusterConfig) -> Iterator[Finding]:
    """Mounts are overwritten and pruned, which must never happen to what jobs have stored."""
    sections: dict[KeyPath, ClusterConfig | HeadConfig | WorkerGroup | None] = {
        (): config,
        ("head",): config.head,
        **{("worker_groups", name): group for name, group in config.worker_groups.items()},
    }
    paths: dict[KeyPath, str] = {
        ("cluster_synced_files", index): path
        for index, path in enumerate(config.cluster_synced_files)
    }
    for above, section in sections.items():
        if section is None:
            continue
        paths |= {(*above, "file_mounts", target): target for target in section.file_mounts}
        if STORAGE_VARIABLE in section.env:
            yield Finding((*above, "env", STORAGE_VARIABLE), "is set by shared_storage; keep one")
    if folder := folder_of(config.shared_storage):
        for key, path in paths.items():
            if path and path.startswith("/") and _overlap(_absolute(path), folder):
                yield Finding(
                    key,
                    "overlaps shared_storage, where the library overwrites and deletes nothing;"
                    " choose another path, or upload() the files once",
                )


def secrets_of_uri(storage: str) -> list[str]:
    """Its password, and the parameters that are named like secrets."""
    if not is_uri(storage):
        return []
    found = re.findall(r"://[^/:@]*:([^@]+)@", storage)
    for name, value in re.findall(r"[?&]([^=&]+)=([^&]+)", storage):
        found += [value] if name == "sig" or suggests_secret(name) else []
    return [*found, *map(unquote, found)]


def _absolute(path: str) -> str:
    # Two slashes at the start would stay.
    return posixpath.normpath("/" + path.lstrip("/"))


def _overlap(one: str, other: str) -> bool:
    return PurePosixPath(one).is_relative_to(other) or PurePosixPath(other).is_relative_to(one)
