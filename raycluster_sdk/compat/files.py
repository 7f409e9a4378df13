"""Copying files, with rsync's reading of paths."""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
import stat
import tempfile
from pathlib import Path

from raycluster_sdk.blocking import Cluster
from raycluster_sdk.blocking.bridge import wait
from raycluster_sdk.cluster.cluster import LocalPath
from raycluster_sdk.compat.addresses import find_node
from raycluster_sdk.compat.configs import ConfigSource, load
from raycluster_sdk.config.hosts import local_path
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.mounts import mounts_of
from raycluster_sdk.errors import CommandError, ConfigError
from raycluster_sdk.files.layout import names_a_folder
from raycluster_sdk.files.local import explain
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.tree import PARTIAL, Tree

_ANCHORED = re.compile(r"(?P<sign>[+-] )?/(?P<top>[^/]*)(?P<rest>.*)", re.DOTALL)


def rsync(
    cluster_config: ConfigSource,
    *,
    source: LocalPath | None,
    target: LocalPath | None,
    down: bool,
    ip_address: str | None = None,
    use_internal_ip: bool = False,
    no_config_cache: bool = False,
    should_bootstrap: bool = True,
) -> None:
    """Copy files to or from a node. Given neither path, upload the file mounts.

    The config's `rsync_exclude` and `rsync_filter` apply both ways.

    Args:
        cluster_config: A dict, the path of a YAML file, or a `ClusterConfig`.
        source: A file or a folder. With a closing slash it stands for a folder's contents, and
            without for the folder itself. Wildcards are not expanded.
        target: Where it goes.
        down: Copies from the node to this machine.
        ip_address: Any address or name of the node. None is the head.
        use_internal_ip: Has no effect, since any address selects its node.
        no_config_cache: Has no effect, since nothing is cached.
        should_bootstrap: Has no effect, since no config needs preparing.

    Raises:
        CommandError: The node could not read or write the files.
        ConfigError: The config is invalid, only one path is given, or a local path is unusable.
        NotRunningError: There is no cluster, or no such node.
        UnreachableError: The node cannot be reached.
    """
    if bool(source) != bool(target):
        raise ConfigError("give both source and target, or neither to upload the file mounts")
    if down and not source:
        raise ConfigError("down=True needs a source and a target")
    with Cluster(load(cluster_config)) as cluster:
        found = find_node(cluster, ip_address)
        config, node = cluster.config, found.name
        if not source or not target:
            for remote, (_, mount) in mounts_of(config, found.group).items():
                if mount.source:
                    _send(cluster, node, local_path(config, mount.source), remote)
        elif down:
            _download(cluster, node, os.fspath(source), os.fspath(target))
        else:
            _upload(cluster, node, os.fspath(source), os.fspath(target))


def _upload(cluster: Cluster, node: str, source: str, target: str) -> None:
    name = _own_name(source)
    local = Path(os.path.expanduser(source)).absolute()
    if name and os.path.isdir(local):
        target = posixpath.join(target, name)
    _send(cluster, node, local, target, name)


def _send(cluster: Cluster, node: str, source: Path, target: str, name: str = "") -> None:
    excludes, filters = _excludes(cluster.config, name), cluster.config.rsync_filter
    cluster.upload(source, target, node, excludes=excludes, filter_files=filters)


def _download(cluster: Cluster, node: str, source: str, target: str) -> None:
    """Through a temporary folder, to learn whether the source is a folder and to apply filters."""
    name, local = _own_name(source), Path(os.path.expanduser(target)).absolute()
    try:
        near = next(folder for folder in (local, *local.parents) if folder.is_dir())
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=near) as stage:
            staged = Path(stage, "download")
            cluster.download(source, staged, node)
            if staged.is_dir():
                _move_into(_scan(cluster.config, staged, name), local / name)
                return
            if names_a_folder(target) or local.is_dir():
                local /= posixpath.basename(source.rstrip("/"))
            local.parent.mkdir(parents=True, exist_ok=True)
            os.replace(staged, local)
    except CommandError as error:
        if any(wildcard in source for wildcard in "*?["):
            error.add_note("Wildcards are not expanded; name one file or folder.")
        raise
    except OSError as error:
        raise ConfigError(
            f"cannot download {source} to {explain(error, local)}. Choose another target"
        ) from None


def _move_into(tree: Tree, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    tree.source.chmod(0o700)
    folders = []
    for entry in tree.entries:
        staged, final = (top / os.fsdecode(entry.name) for top in (tree.source, target))
        if stat.S_ISDIR(entry.mode):
            # As in rsync, a link that is in a folder's place is not followed.
            if final.is_symlink() or final.is_file():
                final.unlink()
            final.mkdir(exist_ok=True)
            for folder in (staged, final):
                folder.chmod(0o700)
            folders.append((final, entry))
        elif final.is_dir() and not final.is_symlink():
            raise ConfigError(f"cannot download over the folder {final}; move it away")
        else:
            staged.replace(final)
    for final, entry in reversed(folders):
        final.chmod(stat.S_IMODE(entry.mode))
        os.utime(final, ns=(entry.mtime_ns, entry.mtime_ns))


def _own_name(source: str) -> str:
    """The name that a folder keeps at the target; empty where only its contents are meant."""
    return "" if names_a_folder(source) else posixpath.basename(source)


def _scan(config: ClusterConfig, source: Path, name: str) -> Tree:
    return wait(Scanner().scan(source, _excludes(config, name), config.rsync_filter, hashed=False))


def _excludes(config: ClusterConfig, name: str) -> list[str]:
    """rsync anchors patterns above a folder that keeps its name; a scan anchors them inside."""
    excludes = []
    for pattern in config.rsync_exclude:
        anchored = _ANCHORED.fullmatch(pattern) if name else None
        if anchored is None or "**" in anchored["top"]:
            excludes.append(pattern)
        elif fnmatch.fnmatchcase(name, anchored["top"]):
            sign, rest = anchored["sign"] or "", anchored["rest"][1:]
            # A pattern for the folder itself only matters if it excludes.
            if rest or sign != "+ ":
                excludes.append(f"{sign}/{rest or '*'}")
    return excludes
