"""Splitting run options into words as bash would, without running anything."""

from __future__ import annotations

import re
from collections.abc import Iterable

import attrs

from raycluster_sdk.errors import ConfigError

_BLANKS = " \t\r\n"
_OPERATORS = ";&|<>()"
_CLOSERS = {"(": ")", "{": "}"}
_PARAMETER = re.compile(r"\$([A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!\[-])")
# Globs, braces and `~`, which bash also expands in anything shaped like an assignment.
_SPECIAL = re.compile(r"[*?]|\[[^\[\]:]+\]|\{[^{]*(,|\.\.)[^{]*\}|^~|^\w+=(.*:)?~")
_DEEPEST = 20


@attrs.frozen(repr=False)
class Word:
    """`text` has lost its quotes, and is final unless the word `expands`."""

    text: str
    source: str
    expands: bool = False


def split_words(items: Iterable[str]) -> list[Word]:
    """Raises `ConfigError`, which quotes none of the text: any of it may be a secret."""
    line = " ".join(items)
    if re.search("[\0\ud800-\udfff]", line):
        raise ConfigError("run options cannot hold a NUL character or invalid Unicode; remove it")
    return _Scanner(line).words()


class _Scanner:
    def __init__(self, line: str) -> None:
        self._line = line
        self._at = 0
        self._expands = False

    def words(self) -> list[Word]:
        words = []
        while char := self._peek():
            if char in _BLANKS:
                self._at += 1
            elif self._peek(2) == "\\\n":
                self._at += 2
            elif char == "#":
                raise ConfigError("an unquoted # hides the options after it; quote or remove it")
            else:
                words.append(self._word())
        return words

    def _peek(self, count: int = 1) -> str:
        return self._line[self._at : self._at + count]

    def _take(self, opener: str) -> str:
        if not (char := self._peek()):
            raise ConfigError(f"unbalanced quotes or brackets: a {opener} is never closed")
        self._at += 1
        return char

    def _word(self) -> Word:
        start, self._expands = self._at, False
        text = unquoted = ""
        while (char := self._peek()) and char not in _BLANKS:
            if char in _OPERATORS:
                raise ConfigError(
                    f"the shell operator {char} cannot be part of run options; quote it if it "
                    "belongs to a value, or move the command to initialization_commands"
                )
            text += self._piece(0)
            unquoted += "\0" if char in "\\'\"$`" else char
        expands = self._expands or _SPECIAL.search(unquoted) is not None
        return Word(text, self._line[start : self._at], expands)

    def _piece(self, depth: int) -> str:
        """Reads one character, quotation or expansion."""
        if self._peek(2) == "$'":
            return self._until("'", 2)
        if self._peek(2) == '$"':
            self._at += 1
        if self._peek() in ("$", "`"):
            return self._expansion(depth)
        char = self._take("(")
        if char == "\\":
            if not self._peek():
                raise ConfigError("run options end with a backslash; remove it")
            return self._take(char).replace("\n", "")
        if char == '"':
            return self._double_quoted(depth)
        if char == "'":
            return "".join(iter(lambda: self._take("'"), "'"))
        return char

    def _double_quoted(self, depth: int) -> str:
        text = ""
        while True:
            if self._peek() in ("$", "`"):
                text += self._expansion(depth)
            elif (char := self._take('"')) == '"':
                return text
            elif char == "\\" and self._peek() in ("$", "`", '"', "\\", "\n"):
                text += self._take('"').replace("\n", "")
            else:
                text += char

    def _expansion(self, depth: int) -> str:
        start, opener = self._at, self._peek(2)
        if opener[0] == "`":
            return self._until("`", 1)
        if opener[1:] in _CLOSERS:
            self._at += 2
            self._brackets(opener, depth + 1)
        elif match := _PARAMETER.match(self._line, start):
            self._at = match.end()
        else:
            return self._take("$")
        self._expands = True
        return self._line[start : self._at]

    def _brackets(self, opener: str, depth: int) -> None:
        if depth > _DEEPEST:
            raise ConfigError("run options nest too many expansions; move them into a script")
        while (char := self._peek()) != _CLOSERS[opener[-1]]:
            if not char:
                self._take(opener)
            elif char == "(" == opener[-1]:
                self._at += 1
                self._brackets(char, depth + 1)
            else:
                self._piece(depth)
        self._at += 1

    def _until(self, closer: str, skip: int) -> str:
        start, self._expands = self._at, True
        self._at += skip
        while (char := self._take(closer)) != closer:
            if char == "\\":
                self._take(closer)
        return self._line[start : self._at]
