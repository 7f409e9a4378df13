"""What the known_hosts files say about a host, and adding to them.

asyncssh's reader fails on one bad line, parses every key in the file, and confuses ports.
"""

from __future__ import annotations

import base64
import contextlib
import hmac
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path

import asyncssh
import attrs

# Between processes, appending is enough: at worst a line is there twice.
_saving = threading.Lock()


@attrs.define
class KnownHost:
    """`name` is as the files write it: `host`, or `[host]:port`."""

    name: str
    keys: list[asyncssh.SSHKey] = attrs.Factory(list)
    authorities: list[asyncssh.SSHKey] = attrs.Factory(list)
    revoked: list[asyncssh.SSHKey] = attrs.Factory(list)
    # Listed without the port: good if they match, as for ssh, but no sign of a change if not.
    portless: list[asyncssh.SSHKey] = attrs.Factory(list)
    file: Path | None = None


def look_up(files: Sequence[Path], host: str, port: int) -> KnownHost:
    """Every key that the files list for the host. Missing files and bad lines are skipped."""
    host = host.lower()
    known = KnownHost(host if port == 22 else f"[{host}]:{port}")
    for file in files:
        try:
            lines = file.read_text(errors="replace").splitlines()
        except OSError:
            continue
        for line in lines:
            # ssh also skips a line that it cannot read.
            with contextlib.suppress(ValueError):
                _read_line(known, host, file, line.split())
    return known


def save(file: Path, name: str, key: asyncssh.SSHKey) -> None:
    """Append the key to `file`, unless it is there already."""
    line = b" ".join([name.encode(), *key.export_public_key().split()[:2]]) + b"\n"
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (
        _saving,
        open(file, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream,
    ):
        stream.seek(0)
        text = stream.read()
        if b"\n" + line not in b"\n" + text:
            stream.write(line if text[-1:] in (b"", b"\n") else b"\n" + line)


def _read_line(known: KnownHost, host: str, file: Path, words: list[str]) -> None:
    if len(words) < 3 or words[0].startswith("#"):
        return
    marker = words.pop(0) if words[0].startswith("@") else ""
    patterns, algorithm, data = words[:3]
    exact = _matches(patterns, known.name)
    if not exact and (known.name == host or not _matches(patterns, host)):
        return
    key = asyncssh.import_public_key(f"{algorithm} {data}")
    if marker == "@revoked":
        known.revoked.append(key)
    elif marker == "@cert-authority":
        known.authorities.append(key)
    elif not marker and exact:
        known.keys.append(key)
        known.file = known.file or file
    elif not marker:
        known.portless.append(key)


def _matches(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        salt, digest = map(base64.b64decode, patterns[3:].split("|"))
        return hmac.digest(salt, name.encode(), "sha1") == digest
    hits = [each for each in patterns.lower().split(",") if _fits(each.removeprefix("!"), name)]
    return bool(hits) and not any(hit.startswith("!") for hit in hits)


def _fits(pattern: str, name: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return pattern == name
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name))
