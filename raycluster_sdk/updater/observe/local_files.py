"""What planning reads on this machine: the mounts' sources, and a token among them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from pathlib import Path

from raycluster_sdk.config.hosts import local_path
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.mounts import all_mounts, mounts_of
from raycluster_sdk.config.serve import read_document
from raycluster_sdk.config.textfile import decode
from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.files.inline import inline_tree
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.updater.decide.resolve import LocalFiles

_TOKEN_FILE = "~/.ray/auth_token"


async def read_local_files(config: ClusterConfig, scanner: Scanner) -> LocalFiles:
    trees, problems, token = {}, [], None
    on_head = {key for key, _ in mounts_of(config, None).values()}
    for key, mount in all_mounts(config):
        target = str(key[-1])
        if mount.files is not None:
            tree = trees[key] = await asyncio.to_thread(inline_tree, target, mount.files)
            for name, content in tree.held.items() if key in on_head else ():
                if target.rstrip("/") + os.fsdecode(name[1:]) == _TOKEN_FILE:
                    token = decode(content).strip() or None
            continue
        source = local_path(config, mount.source)
        try:
            trees[key] = await scanner.scan(source, config.rsync_exclude, config.rsync_filter)
        except ConfigError as error:
            problems += [Problem(each.message, ".".join(map(str, key))) for each in error.problems]
            continue
        if key not in on_head:
            continue
        if target == _TOKEN_FILE:
            token = await asyncio.to_thread(_read_token, source)
        elif target.rstrip("/") == os.path.dirname(_TOKEN_FILE):
            inside = source / "auth_token" if source.is_dir() else source
            if inside.name == "auth_token":
                token = await asyncio.to_thread(_read_token, inside)
    if problems:
        raise ConfigError(problems)
    serve = await asyncio.to_thread(read_document, config) if config.serve else None
    return LocalFiles(trees, token, serve=serve)


def mount_source(spec: NodeSpec) -> str:
    """A digest of where a node's mounts come from. What is there now is newer than any copy."""
    sources = {
        target: str(mount.tree.source) for target, mount in spec.settings.file_mounts.items()
    }
    config = spec.config
    return digest([socket.gethostname(), sources, config.rsync_exclude, config.rsync_filter])


def _read_token(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        return decode(path.read_bytes()).strip() or None
    return None
