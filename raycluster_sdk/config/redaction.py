"""What counts as a secret, and how it is found in text.

This sits below `model.secrets`, where the rest of the library gets it, because a config's own
`repr` needs it too.
"""

from __future__ import annotations

import collections
import functools
import html
import re
from collections.abc import Iterable, Mapping

HIDDEN = "<hidden>"
_WORDS = r"token(?!iz)|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|private)[_-]?key"
_SECRET_NAME = re.compile(rf"{_WORDS}|(?:^|_)(?:key|pass|pwd|auth)(?:_|$)", re.IGNORECASE)
_SWITCHES = ("true", "false", "none")
_ASSIGNED = rf"(?:{_WORDS}|_key|_pass)="
_QUOTED = r"""(?:\$'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|'[^']*'|\\.)"""
# One shell word. A quote at its very end closes the text around it, and is no part of it.
_GOES_ON = r"""(?:(?<=["'])|(?=["'][^\s;&|)]))"""
_VALUE = rf"""(?:{_QUOTED}|[^\s"';&|$<])(?:\\.|[^\s"';&|]|{_GOES_ON}{_QUOTED})*+"""
# Each keeps its first group and hides the rest.
_PATTERNS = (
    # `set -x` quotes a whole argument, as in '--password=it'\''s mine'.
    re.compile(
        rf"((?<!\S)'[\w-]{{0,100}}{_ASSIGNED})(?![$<])(?:'\\''|'\"'\"'|[^'\n])++(?=')",
        re.IGNORECASE,
    ),
    re.compile(rf"({_ASSIGNED}){_VALUE}", re.IGNORECASE),
    re.compile(rf"(--[\w-]{{0,30}}(?:{_WORDS}) +)(?!-){_VALUE}", re.IGNORECASE),
    re.compile(r"(://[^/\s:@]{0,100}:)[^/\s@]{1,500}(?=@)"),
    re.compile(r"(https?://)[\w.~+%-]{16,500}(?=@)"),
    re.compile(rf"(\b(?:login|sshpass)\b[^\n;&|]{{0,200}}? -p +){_VALUE}"),
    re.compile(
        r"(\bcurl\b[^\n;&|]{0,200}? (?:-u|--user) +'[^\s:']{1,100}:)(?:'\\''|[^'\n])++(?=')"
    ),
    re.compile(r"(\bcurl\b[^\n;&|]{0,200}? (?:-u|--user) +[\"']?[^\s:]{1,100}:)[^\s\"';&|$]+"),
    re.compile(r"(Bearer +|Authorization: +Basic +)[\w.~+/=-]{8,}"),
)

# No quoting changes these characters.
_PLAIN = re.compile(r"[A-Za-z0-9_.-]+")
_PIECES = re.compile(rf"""(?P<plain>{_PLAIN.pattern})|(?P<quotes>['"\\]+)|.""", re.DOTALL)
_ONE_QUOTE = r"""(?i:(?:%(?:25)?|\\u00|\\x)(?:22|27|5c)|&(?:quot|apos|#x2[27]|#0?3[49]);|['"\\])"""
_END = 100
_CLUE = 32
_ESCAPE = r"\\{1,16}"
_LETTER_ESCAPES = {"\a": "a", "\b": "b", "\t": "t", "\x1b": "[eE]"}


def suggests_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def is_harmless(name: str, value: str) -> bool:
    """Whether output may keep a value: a switch, or a place to which an error has to point."""
    return value.lower() in _SWITCHES or _is_path(value) or name.endswith(("DIR", "PATH", "HOME"))


def _is_path(value: str) -> bool:
    return value.startswith(("/", "~", "./", "../"))


def is_secret(name: str, value: str) -> bool:
    """Whether a variable is surely a secret, so that an export must not hold its value.

    It is if its name suggests one, or if it has 12 characters or more and is no path.
    """
    is_long = len(value) >= 12 and not _is_path(value)
    return value.lower() not in _SWITCHES and (suggests_secret(name) or is_long)


def secret_values(env: Mapping[str, str]) -> list[str]:
    """The values of `env` that `is_secret` picks."""
    return [value for name, value in env.items() if is_secret(name, value)]


def secret_params(params: Mapping[str, object]) -> dict[str, str]:
    """The `ray start` flags that hold a secret, such as `redis-password`, with their values."""
    return {name: str(value) for name, value in params.items() if re.search(_WORDS, name)}


def searchable(secrets: Iterable[str | None]) -> list[str]:
    """The texts to give to `redact`, the longest first, since one may hold another."""
    # Output is passed on line by line, so each line of a secret must be known by itself.
    lines = {line.strip() for text in secrets if text for line in text.splitlines()}
    return sorted((line for line in lines if len(line) >= 4), key=lambda line: (-len(line), line))


class SecretIndex:
    """Narrows many secrets down to those that a text may hold, without trying each.

    Each secret is filed under a clue: the plain part of it that the fewest others share.
    """

    def __init__(self, secrets: Iterable[str | None]) -> None:
        self.secrets = searchable(secrets)
        parts = [{word[-_CLUE:] for word in _PLAIN.findall(each)} for each in self.secrets]
        shared = collections.Counter(word for words in parts for word in words)
        self._places: dict[str, list[int]] = {}
        for place, words in enumerate(parts):
            clue = min(words, key=lambda word: (shared[word], -len(word)), default="")
            self._places.setdefault(clue, []).append(place)
        self._lengths = set(map(len, self._places))

    def suspects(self, text: str) -> list[str]:
        """The secrets to give to `redact` for this text."""
        clues: Iterable[str] = self._places
        if len(text) * len(self._lengths) < len(self._places):
            pieces = {text[i : i + n] for n in self._lengths for i in range(len(text))}
            clues = filter(self._places.__contains__, pieces)
        places = [place for clue in clues if clue in text for place in self._places[clue]]
        return [self.secrets[place] for place in sorted(places)]


def redact(text: str, secrets: Iterable[str]) -> str:
    """Hide these secrets, however they are quoted, and whatever is written like a secret."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
        # Compiling is slow, and only needed for a text that holds all the plain parts.
        if len(text) >= len(secret) and all(word[0] in text for word in _PLAIN.finditer(secret)):
            text = _pattern(secret).sub(HIDDEN, text)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def name_value(text: str, value: str, name: str) -> str:
    """Put a variable's name in the place of its value, however that is quoted.

    A short value counts only as a whole word, since it may be a part of many others.
    """
    if len(text) < len(value) or not all(word[0] in text for word in _PLAIN.finditer(value)):
        return text
    pattern = _pattern(value).pattern
    if len(value) < 8:
        pattern = rf"(?<!\w)(?<!\w[.-])(?:{pattern})(?![.-]?\w)"
    return re.sub(pattern, lambda _: f"<{name}>", text)


@functools.lru_cache(maxsize=256)
def _pattern(secret: str) -> re.Pattern[str]:
    if len(secret) <= 2 * _END:
        return re.compile(_any_quoting(secret))
    # A whole long secret would take seconds to compile, so it is found by its two ends.
    middle = f".{{{len(secret) - 2 * _END},}}?"
    return re.compile(_any_quoting(secret[:_END]) + middle + _any_quoting(secret[-_END:]))


def _any_quoting(secret: str) -> str:
    """A pattern for the secret as shells, JSON, URLs, HTML and `repr` write it, also nested."""
    pattern, following = [], ""
    for piece in reversed(list(_PIECES.finditer(secret))):
        text = piece[0]
        if piece["quotes"]:
            # Each layer of quoting turns one quote into several. The group is atomic so that a
            # near miss does not try every way of splitting them.
            own = f"(?>{_ONE_QUOTE}{{{len(text)},{32 * len(text)}}}(?={following}))"
        else:
            own = re.escape(text) if piece["plain"] else _any_escape(text)
        pattern.append(following := own)
    return "".join(reversed(pattern))


def _any_escape(char: str) -> str:
    code, units = ord(char), char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    forms = [
        "".join(
            f"(?:%(?:25)?{byte:02x}|{_ESCAPE}(?:x{byte:02x}|{byte:03o}))"
            for byte in char.encode("utf-8", "surrogatepass")
        ),
        "".join(f"{_ESCAPE}u{unit}" for unit in units),
        f"{_ESCAPE}(?:x{code:02x}|U{code:08x}|{_LETTER_ESCAPES.get(char, '(?!)')})",
        *([r"\+|%2b"] if char == " " else []),
        *([html.escape(char)] if char in "&<>" else []),
    ]
    return rf"(?:(?i:{'|'.join(forms)})|\\{{0,16}}{re.escape(char)})"
