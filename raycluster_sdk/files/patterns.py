"""rsync's exclude patterns."""

from __future__ import annotations

import itertools
import json
import os
import re
import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_TOKEN = re.compile(rb"\*\*+|\\.|\[[!^]?+\]?+(?:\[:\w*:\]|\\.|[^\]])*+\]|.", re.DOTALL)
_MEMBER = re.compile(rb"\[:(\w*):\]|(\\.|.)(?:-(\\.|.))?", re.DOTALL)
_GRAPHIC = string.ascii_letters + string.digits + string.punctuation
_CLASSES = {
    b"alnum": string.ascii_letters + string.digits,
    b"alpha": string.ascii_letters,
    b"blank": " \t",
    b"cntrl": "".join(map(chr, [*range(32), 127])),
    b"digit": string.digits,
    b"graph": _GRAPHIC,
    b"lower": string.ascii_lowercase,
    b"print": _GRAPHIC + " ",
    b"punct": string.punctuation,
    b"space": string.whitespace,
    b"upper": string.ascii_uppercase,
    b"xdigit": string.hexdigits,
}
_NEVER = b"(?!)"
_WILDCARDS = {b"*": b"[^/]*", b"?": b"[^/]", b"[": _NEVER, b"\\": _NEVER}


class _Rule(NamedTuple):
    excludes: bool
    for_files: bytes
    for_folders: bytes


def decode_patterns(data: bytes) -> str:
    """A file of patterns, which an editor may have saved with a byte-order mark or as UTF-16."""
    return data.decode(json.detect_encoding(data), "surrogateescape")


class Excludes:
    """Decides on names such as `./a/b`. The first rule that matches wins."""

    def __init__(self, rules: Sequence[_Rule] = (), first: Excludes | None = None) -> None:
        # Neighbours with the same verdict share one expression, which keeps long lists fast.
        self._groups: list[tuple[bool, re.Pattern[bytes], re.Pattern[bytes]]] = (
            list(first._groups) if first else []
        )
        for verdict, group in itertools.groupby(rules, lambda rule: rule.excludes):
            _, for_files, for_folders = zip(*group, strict=True)
            self._groups.append((verdict, _any_of(for_files), _any_of(for_folders)))

    def __bool__(self) -> bool:
        return bool(self._groups)

    @classmethod
    def from_options(cls, patterns: Iterable[str]) -> Excludes:
        """Read the values of `--exclude`, where `+ ` includes and a lone `!` starts afresh."""
        rules: list[_Rule] = []
        for pattern in map(os.fsencode, patterns):
            if pattern == b"!":
                rules.clear()
            elif pattern[:2] in (b"+ ", b"- "):
                rules.append(_rule(pattern[2:], b".", excludes=pattern[:1] == b"-"))
            elif pattern:
                rules.append(_rule(pattern, b"."))
        return cls(rules)

    def with_file(self, folder: bytes, text: bytes) -> Excludes:
        """Add the lines of a filter file that was found in `folder`."""
        text = decode_patterns(text).encode(errors="surrogateescape")
        lines = [line for line in text.splitlines() if line and line[:1] not in b"#;"]
        return Excludes([_rule(line, folder) for line in lines], self)

    def match(self, name: bytes, is_dir: bool) -> bool:
        for verdict, for_files, for_folders in self._groups:
            if (for_folders if is_dir else for_files).search(name, 1):
                return verdict
        return False


def _any_of(expressions: Iterable[bytes]) -> re.Pattern[bytes]:
    return re.compile(b"/(?:%s)\\Z" % b"|".join(expressions), re.DOTALL)


def _rule(pattern: bytes, folder: bytes, *, excludes: bool = True) -> _Rule:
    """Translate a pattern to expressions for the rest of a name after one of its slashes."""
    folders_only = len(pattern) > 1 and pattern.endswith(b"/")
    pattern = pattern.removesuffix(b"/") if folders_only else pattern
    start = b""
    wild = re.search(rb"[*?[]", pattern) is not None
    if pattern.startswith(b"/"):
        start, pattern = rb"(?<=\A\./)" + re.escape((folder + b"/")[2:]), pattern[1:]
    elif pattern.startswith(b"**"):
        pattern = re.sub(rb"\A\*\*+/", b"", pattern)
    for_files = for_folders = start + _translate(pattern, wild)
    if pattern.endswith(b"/***"):
        for_folders += b"|" + start + _translate(pattern[:-4], wild)
    return _Rule(excludes, _NEVER if folders_only else for_files, for_folders)


def _translate(pattern: bytes, wild: bool) -> bytes:
    # A backslash escapes only in a pattern that has a wildcard.
    if not wild:
        return re.escape(pattern)
    return b"".join(map(_translate_token, _TOKEN.findall(pattern)))


def _translate_token(token: bytes) -> bytes:
    if token in _WILDCARDS:
        return _WILDCARDS[token]
    if token.startswith(b"**"):
        return b".*"
    if not token.startswith(b"["):
        return re.escape(token[-1:])
    negated = token[1:2] in b"!^"
    members: set[int] = set()
    for name, low, high in _MEMBER.findall(token[1 + negated : -1]):
        if low:
            members.update(low[-1:], range(low[-1], (high or low)[-1] + 1))
        elif name in _CLASSES:
            members.update(_CLASSES[name].encode())
        else:
            return _NEVER
    allowed = (set(range(256)) - members if negated else members) - set(b"/")
    return b"[%s]" % re.escape(bytes(sorted(allowed))) if allowed else _NEVER
