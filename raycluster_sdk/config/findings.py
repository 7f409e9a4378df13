"""What the checks find, and how it becomes an error or a warning."""

from __future__ import annotations

import difflib
import re
import sys
import unicodedata
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

import attrs

from raycluster_sdk.errors import ConfigWarning, Problem

KeyPath = tuple[str | int, ...]


@attrs.frozen
class Finding:
    """A remark about one key. `meant` is the key that a misspelt one probably stands for."""

    path: KeyPath
    message: str
    meant: str | None = None
    line: int | None = None

    def under(self, key: str | int) -> Finding:
        return Finding((key, *self.path), self.message, self.meant, self.line)

    def problem(self, file: str | None = None, line: int | None = None) -> Problem:
        path = "".join(_step(key) for key in _above_secrets(self.path)).removeprefix(".")
        return Problem(self.message, path, file, self.line or line)


class Invalid(Exception):
    """Raised by a hook. `partial` is what could be read, so that checking can go on."""

    def __init__(self, findings: str | list[Finding], partial: Any = None) -> None:
        self.findings = [Finding((), findings)] if isinstance(findings, str) else findings
        self.partial = partial


def _above_secrets(path: KeyPath) -> KeyPath:
    """YAML reads an unquoted secret in braces as a mapping, whose keys must not be named."""
    if path[:1] in (("env",), ("auth",)):
        return path[:2]
    if path[:2] == ("head", "env"):
        return path[:3]
    return path[:4] if path[:1] == ("worker_groups",) and path[2:3] == ("env",) else path


def _step(key: str | int) -> str:
    if isinstance(key, int):
        return f"[{key}]"
    # A slip such as `{TOKEN=abc}` or `{ssh_password:abc}` puts a secret into the key.
    shown = re.sub(r"^([\w.-]+[=:\s]).+", r"\1...", key[:200], flags=re.DOTALL)
    return f".{shown}" if re.fullmatch(r"[\w-]+", shown) else f"[{shown!r}]"


def closest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    by_lower = {name.lower(): name for name in known}
    word = unicodedata.normalize("NFKC", word[:80]).lower()
    matches = difflib.get_close_matches(word, by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def warn(problems: Iterable[Problem]) -> None:
    """Issue ConfigWarnings that point at the first caller outside this library."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and _package(frame) in ("raycluster_sdk", "attr", "attrs"):
        frame, level = frame.f_back, level + 1
    for problem in problems:
        warnings.warn(str(problem), ConfigWarning, stacklevel=level)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
