"""The file mounts of a config, which are written in three places."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from raycluster_sdk.config.findings import KeyPath
from raycluster_sdk.config.model import ClusterConfig, FileMount, InlineFile, WorkerGroup
from raycluster_sdk.config.scalars import from_base64


def content_of(file: InlineFile) -> bytes:
    return from_base64(file.text) if file.base64 else file.text.encode()


def all_mounts(config: ClusterConfig) -> Iterator[tuple[KeyPath, FileMount]]:
    """Every mount with its key, whose last part is the target."""
    for target, mount in config.file_mounts.items():
        yield ("file_mounts", target), mount
    for target, mount in config.head.file_mounts.items():
        yield ("head", "file_mounts", target), mount
    for name, group in config.worker_groups.items():
        for target, mount in group.file_mounts.items():
            yield ("worker_groups", name, "file_mounts", target), mount


def mounts_of(config: ClusterConfig, group: str | None) -> Mapping[str, tuple[KeyPath, FileMount]]:
    """The mounts of a group's nodes, or of the head for None, by target and with their keys."""
    own = config.head if group is None else config.worker_groups.get(group, WorkerGroup())
    above: KeyPath = ("head",) if group is None else ("worker_groups", group)
    return {
        target: ((*path, "file_mounts", target), mount)
        for path, section in (((), config.file_mounts), (above, own.file_mounts))
        for target, mount in section.items()
    }
