"""The tree of a mount whose files are in the config."""

from __future__ import annotations

import hashlib
import os
import posixpath
import stat
import time
from collections.abc import Mapping
from pathlib import Path

from raycluster_sdk.config.model import ClusterConfig, InlineFile
from raycluster_sdk.config.mounts import all_mounts, content_of
from raycluster_sdk.files.layout import ancestors
from raycluster_sdk.model.tree import Entry, FileNames, Tree, describe

_USUAL, _PRIVATE = stat.S_IFREG | 0o644, stat.S_IFREG | 0o600


def inline_tree(target: str, files: Mapping[str, InlineFile]) -> Tree:
    """What a scan of the same files would give."""
    # Python trusts its cached bytecode unless the source's time or size has changed.
    now = time.time_ns()
    held, found, secrets = {}, {}, []
    for path, file in files.items():
        name = b"" if path == "." else b"./" + path.encode()
        content = held[name] = content_of(file)
        checksum = hashlib.sha256(content).hexdigest().encode()
        found[name] = Entry(name, stat.S_IFREG | int(file.mode, 8), len(content), now, checksum)
        found |= {each: Entry(each, stat.S_IFDIR | 0o755, 0, now) for each in ancestors(name)}
        if file.secret:
            secrets.append(name)
    exposed = [found[name] for name in sorted(found, key=lambda name: name.split(b"/"))]
    entries = tuple(
        each._replace(mode=_PRIVATE) if each.name in secrets and each.mode == _USUAL else each
        for each in exposed
    )
    facts = describe(entries)
    # Nothing can exist below the null device, so no local file is taken for the source.
    source = Path(os.devnull, posixpath.basename(target.rstrip("/")) or "file")
    return Tree(
        source,
        "." not in files,
        hashlib.sha256(facts).hexdigest(),
        sum(entry.size for entry in entries),
        entries,
        facts,
        files=FileNames.of([name or b"./" + os.fsencode(source.name) for name in held]),
        held=held,
        secrets=tuple(secrets),
        exposed_digest=hashlib.sha256(describe(exposed)).hexdigest(),
    )


def secret_sums(config: ClusterConfig) -> dict[str, list[str]]:
    """The hashes of the config's secret files, by their mounts' targets."""
    sums: dict[str, list[str]] = {}
    for key, mount in all_mounts(config):
        for file in (mount.files or {}).values():
            if file.secret:
                checksum = hashlib.sha256(content_of(file)).hexdigest()
                sums.setdefault(str(key[-1]), []).append(checksum)
    return sums
