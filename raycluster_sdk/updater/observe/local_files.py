"""What planning reads on this machine: the mounts' sources, and a token among them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from pathlib import Path

import attrs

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
from raycluster_sdk.model.tree import Tree
from raycluster_sdk.updater.decide.fields import is_recorded
from raycluster_sdk.updater.decide.mending import UNREAD
from raycluster_sdk.updater.decide.resolve import LocalFiles
from raycluster_sdk.updater.decide.snapshot import Snapshot

_TOKEN_FILE = "~/.ray/auth_token"


async def read_local_files(config: ClusterConfig, scanner: Scanner) -> LocalFiles:
    files, problems = await read_what_is_there(config, scanner)
    if problems:
        raise ConfigError(problems)
    return await with_serve_document(files, config)


async def with_serve_document(files: LocalFiles, config: ClusterConfig) -> LocalFiles:
    serve = await asyncio.to_thread(read_document, config) if config.serve else None
    return attrs.evolve(files, serve=serve)


async def read_what_is_there(
    config: ClusterConfig, scanner: Scanner
) -> tuple[LocalFiles, list[Problem]]:
    """The mounts. A source that cannot be read has a problem, and no tree."""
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
    return LocalFiles(trees, token), problems


def with_stand_ins(files: LocalFiles, snapshot: Snapshot) -> LocalFiles:
    """Take each source that could not be read for what the nodes' records say that it was."""
    config, trees, token = snapshot.layout.config, dict(files.trees), files.token
    records = [state.record for state in snapshot.states.values() if state.record]
    for key, mount in all_mounts(config):
        if key not in trees:
            target = str(key[-1])
            is_dir = any(
                is_recorded(each, config.cluster_name, "file_mounts", [target, None])
                for each in records
            )
            trees[key] = Tree(local_path(config, mount.source), is_dir, UNREAD)
            was_given = any("auth_token" in each.fields for each in records)
            if was_given and _TOKEN_FILE.startswith(target.rstrip("/")):
                token = token or snapshot.kept_token()
    return attrs.evolve(files, trees=trees, token=token)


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
