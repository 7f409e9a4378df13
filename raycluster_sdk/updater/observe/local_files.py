"""What planning reads on this machine: the mounts' sources, and a token among them."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from raycluster_sdk.config.hosts import local_path
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.mounts import all_mounts, mounts_of
from raycluster_sdk.config.serve import read_document
from raycluster_sdk.config.structure import free_form
from raycluster_sdk.config.textfile import decode
from raycluster_sdk.config.writing import plain
from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.files.inline import inline_tree
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.applied import SERVE_FILE, Source, Sources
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
    sources = dict(files.sources)
    serve = await asyncio.to_thread(_serve_document, config, sources) if config.serve else None
    return attrs.evolve(files, serve=serve, sources=sources)


async def read_what_is_there(
    config: ClusterConfig, scanner: Scanner
) -> tuple[LocalFiles, list[Problem]]:
    """The mounts. A source that cannot be read has a problem, and no tree."""
    trees, problems, token = {}, [], None
    applied, sources, borrowed = Sources.of(config), {}, set()
    on_head = {key for key, _ in mounts_of(config, None).values()}
    for key, mount in all_mounts(config):
        target = str(key[-1])
        if mount.files is not None:
            tree = trees[key] = await asyncio.to_thread(inline_tree, target, mount.files)
            for name, content in tree.held.items() if key in on_head else ():
                if target.rstrip("/") + os.fsdecode(name[1:]) == _TOKEN_FILE:
                    token = decode(content).strip() or None
            continue
        source, label = local_path(config, mount.source), ".".join(map(str, key))
        if known := applied.unchanged(label, mount.source):
            if await asyncio.to_thread(_is_still_here, known):
                source = Path(known.path)
            else:
                trees[key] = await _perhaps_a_copy(source, known, config, scanner)
                sources[label] = known
                borrowed.add(key)
                continue
        try:
            trees[key] = await scanner.scan(source, config.rsync_exclude, config.rsync_filter)
        except ConfigError as error:
            problems += [Problem(each.message, label) for each in error.problems]
            continue
        found = await asyncio.to_thread(_token_in, target, source) if key in on_head else None
        token = found or token
        sources[label] = Source(
            written=digest(mount.source),
            machine=socket.gethostname(),
            path=str(trees[key].source),
            is_dir=trees[key].is_dir,
            digest=trees[key].digest,
            has_token=found is not None,
        )
    return LocalFiles(trees, token, sources=sources, borrowed=frozenset(borrowed)), problems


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


def _serve_document(config: ClusterConfig, sources: dict[str, Source]) -> Mapping[str, Any]:
    """Its file is a part of the config, so the cluster keeps the content. It joins `sources`."""
    assert config.serve is not None
    if not isinstance(written := config.serve.config, str):
        return read_document(config)
    known, path = (
        Sources.of(config).unchanged(SERVE_FILE, written),
        str(local_path(config, written)),
    )
    if known and known.text and not _is_still_here(known):
        sources[SERVE_FILE] = known
        document: Mapping[str, Any] = free_form(json.loads(known.text))
        return document
    path = known.path if known else path
    document = read_document(config, Path(path))
    text = json.dumps(plain(document))
    sources[SERVE_FILE] = Source(
        written=digest(written), machine=socket.gethostname(), path=path, text=text
    )
    return document


def _is_still_here(source: Source) -> bool:
    """An empty folder is more likely a missing disk than a wish to empty the nodes."""
    path = Path(source.path)
    with contextlib.suppress(OSError):
        if source.machine == socket.gethostname():
            return any(path.iterdir()) if source.is_dir else path.is_file()
    return False


async def _perhaps_a_copy(
    path: Path, source: Source, config: ClusterConfig, scanner: Scanner
) -> Tree:
    """A folder of another name is not read, since `.` may be a whole home here."""
    with contextlib.suppress(ConfigError):
        if path.name == Path(source.path).name:
            return await scanner.scan(path, config.rsync_exclude, config.rsync_filter)
    return Tree(path, source.is_dir, "")


def _token_in(target: str, path: Path) -> str | None:
    if target.rstrip("/") == os.path.dirname(_TOKEN_FILE):
        path = path / "auth_token" if path.is_dir() else path
        target = _TOKEN_FILE if path.name == "auth_token" else target
    if target != _TOKEN_FILE:
        return None
    with contextlib.suppress(OSError):
        return decode(path.read_bytes()).strip() or None
    return None
