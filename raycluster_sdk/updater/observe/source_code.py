"""Scanning the folder of a package that nodes build or run from its source."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.files.patterns import decode_patterns
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.tree import Tree

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# What tools leave behind, with or without a .gitignore.
_LEFT_BY_TOOLS = (".git", ".venv", "__pycache__", "*.egg-info", ".*_cache", "/build/")
_Rules = Sequence[tuple[Path, "GitIgnoreSpec"]]


async def scan_source(folder: Path, config: ClusterConfig, scanner: Scanner) -> Tree:
    """Without what git ignores, such as data and secrets, or what the config keeps from mounts."""

    def ignored() -> list[str]:
        above = list(folder.parents)
        tops = [x for name in (".git", "uv.lock") for x in (folder, *above) if (x / name).exists()]
        top = tops[0] if tops else folder
        rules = [rule for x in above if x.is_relative_to(top) for rule in _rules_in(x)]
        rules.append((folder, _spec(_LEFT_BY_TOOLS)))
        names = (each.relative_to(folder).as_posix() for each in _ignored(folder, rules))
        return sorted("/" + _literal(name) for name in names)

    excludes = [*config.rsync_exclude, *await asyncio.to_thread(ignored)]
    return await scanner.scan(folder, excludes, config.rsync_filter)


def _ignored(top: Path, rules: _Rules) -> Iterator[Path]:
    """The nearest file that has a say on a name decides."""
    applying = {top: rules}
    for name, folders, files in os.walk(top):
        here = Path(name)
        rules = [*_rules_in(here), *applying.pop(here)]
        for child, slash in [*((each, "/") for each in folders), *((each, "") for each in files)]:
            path = here / child
            verdicts = (
                spec.check_file(path.relative_to(base).as_posix() + slash).include
                for base, spec in rules
            )
            if next((each for each in verdicts if each is not None), False):
                yield path
            elif slash:
                applying[path] = rules
        folders[:] = [each for each in folders if here / each in applying]


def _rules_in(folder: Path) -> _Rules:
    file = folder / ".gitignore"
    if not os.path.isfile(file):
        return []
    try:
        lines = decode_patterns(file.read_bytes()).splitlines()
        return [(folder, _spec(lines))]
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None


def _spec(lines: Sequence[str]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(lines)


def _literal(name: str) -> str:
    """rsync takes a backslash for an escape only in a pattern with a wildcard."""
    return re.sub(r"[*?[\\]", r"\\\g<0>", name) if re.search(r"[*?[]", name) else name
