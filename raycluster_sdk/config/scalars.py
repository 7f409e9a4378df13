"""Strict readers for single values. No message repeats the value, which may be a secret."""

from __future__ import annotations

import base64
import math
import os
import re
from collections.abc import Mapping, Sequence

from raycluster_sdk.config.findings import Invalid, closest

UNFILLED = "holds a template placeholder; fill it in, since nothing is substituted on loading"
_PLACEHOLDER = re.compile(r"\{\{|\{%|\$[{(A-Za-z_]|<[\w .-]{1,80}>|\{\w{1,80}\}|%\(\w{1,80}\)s")
_TEMPLATE = re.compile(r"\$\{\w|\{\{ ?[\w.]|\$[A-Z][A-Z0-9_]+\b")
_SAMPLE = re.compile(r"(?:YOUR|TYPICALLY|REPLACE)_[A-Z0-9_]+|[A-Z0-9_]+_(?:HOSTNAME|IP)|CHANGE_?ME")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_LARGEST = 2**63


class Unquoted(str):
    """YAML text that could also be a number or a boolean. The key's type decides which.

    `value` is None where YAML's reading would surprise (`22:22`, `0755`), and `exact` says that
    the value is written back as the same text.
    """

    value: bool | int | float | None
    exact: bool


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.search(text) is not None


def is_template(text: str) -> bool:
    """Stricter than `is_placeholder`, for text that may hold any character."""
    return _TEMPLATE.search(text) is not None


def is_sample(text: str) -> bool:
    """Whether this is a stand-in such as YOUR_USERNAME, which is still a legal name."""
    return _SAMPLE.fullmatch(text) is not None


def describe(value: object) -> str:
    if isinstance(value, Unquoted) and value.value is not None:
        value = value.value
    if value is None:
        return "null"
    for kind, name in (
        (bool, "a boolean"),
        (int, "a whole number"),
        (float, "a decimal number"),
        (str, "text"),
        (Mapping, "a mapping"),
        (list | tuple, "a list"),
    ):
        if isinstance(value, kind):
            return name
    return f"a value of type {type(value).__name__}"


def mismatch(wanted: str, value: object, remedy: str = "") -> Invalid:
    if isinstance(value, str) and (_PLACEHOLDER.match(value) or is_sample(value)):
        return Invalid(f"expected {wanted}, but it {UNFILLED}")
    return Invalid(f"expected {wanted}, got {describe(value)}" + (f"; {remedy}" if remedy else ""))


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None:
        raise mismatch("text", value, "give a value or remove the entry (YAML reads ~ as null)")
    if isinstance(value, Mapping):
        raise mismatch("text", value, "in YAML, quote text that holds ': ' or starts with '{'")
    if not isinstance(value, str):
        raise mismatch("text", value, "put it in quotes" if isinstance(value, int | float) else "")
    if _NOT_TEXT.search(value):
        raise Invalid("holds a NUL or a lone surrogate, which no command can take; remove it")
    return str.__str__(value)


def boolean(value: object) -> bool:
    meant = value.value if isinstance(value, Unquoted) else value
    if not isinstance(meant, bool):
        raise mismatch("true or false", value, _unquote(value))
    return meant


def number(value: object, wanted: str = "a number") -> int | float:
    meant = value.value if isinstance(value, Unquoted) else value
    if isinstance(meant, bool) or not isinstance(meant, int | float):
        raise mismatch(wanted, value, _unquote(value))
    if not -_LARGEST < meant < _LARGEST or math.isnan(meant):
        raise Invalid(f"expected {wanted} that is finite and fits in 64 bits")
    return int(meant) if isinstance(meant, int) else float(meant)


def integer(value: object, wanted: str = "a whole number") -> int:
    meant = number(value, wanted)
    if not isinstance(meant, int):
        raise mismatch(wanted, value)
    return meant


def port(value: object) -> int | str:
    if isinstance(value, str) and value == "auto":
        return "auto"
    return integer(value, "a port number or auto")


def choice(value: object, choices: Sequence[str]) -> str:
    wanted = f"one of {', '.join(choices)}"
    if not isinstance(value, str):
        raise mismatch(wanted, value, "quote 'off'" if value is False and "off" in choices else "")
    if value not in choices:
        meant = closest(value, choices)
        raise Invalid(f"expected {wanted}" + (f"; did you mean {meant!r}?" if meant else ""))
    return str.__str__(value)


def untyped(value: object) -> bool | int | float | str:
    """Read a value whose key has no type of its own, keeping text that YAML would mangle."""
    if isinstance(value, Unquoted) and value.exact:
        value = value.value
    if isinstance(value, bool):
        return value
    return number(value) if isinstance(value, int | float) else text(value)


def is_text(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="replace").encode() == data


def from_base64(written: str) -> bytes:
    """White space is skipped. Anything else that is not Base64 raises ValueError."""
    return base64.b64decode("".join(written.split()), validate=True)


def _unquote(value: object) -> str:
    if isinstance(value, Unquoted):
        return "write plain digits, with no leading zero or colon" if value.value is None else ""
    return "write it without quotes or units" if isinstance(value, str) else ""
