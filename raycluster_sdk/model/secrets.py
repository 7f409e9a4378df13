"""Keeping secrets out of plans, events, errors, logs and records."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from raycluster_sdk.config.model import ClusterConfig

HIDDEN = "<hidden>"
_WORDS = r"token(?!iz)|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|private)[_-]?key"
_SECRET_NAME = re.compile(rf"{_WORDS}|(?:^|_)(?:key|pass|pwd|auth)(?:_|$)", re.IGNORECASE)
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"';&|$<][^\s"';&|]*)"""
# Each keeps its first group and hides the rest.
_PATTERNS = (
    re.compile(rf"((?:{_WORDS}|_key|_pass)=){_VALUE}", re.IGNORECASE),
    re.compile(rf"(--[\w-]{{0,30}}(?:{_WORDS}) +)(?!-){_VALUE}", re.IGNORECASE),
    re.compile(r"(://[^/\s:@]{0,100}:)[^/\s@]{1,500}(?=@)"),
    re.compile(r"(https?://)[\w.~+%-]{16,500}(?=@)"),
    re.compile(rf"(\b(?:login|sshpass)\b[^\n;&|]{{0,200}}? -p +){_VALUE}"),
    re.compile(r"(\bcurl\b[^\n;&|]{0,200}? (?:-u|--user) +[\"']?[^\s:]{1,100}:)[^\s\"';&|$]+"),
    re.compile(r"(Bearer +)[\w.~+/=-]{8,}"),
)


class Redactor:
    """Hides the secrets that it knows, and whatever is written like one."""

    def __init__(self, secrets: Iterable[str | None] = ()) -> None:
        # Output is passed on line by line, so each line of a secret must be known by itself.
        parts = {line.strip() for text in secrets if text for line in text.splitlines()}
        self._secrets = sorted((part for part in parts if len(part) >= 4), key=len, reverse=True)

    @classmethod
    def of(cls, config: ClusterConfig, *more: str | None) -> Redactor:
        logins = (config.auth.ssh_password, config.auth.ssh_passphrase)
        envs = (config.env, *(group.env for group in config.worker_groups.values()))
        values = [value for env in envs for value in secret_values(env)]
        return cls([*more, *values, *(text for text in logins if isinstance(text, str))])

    def plus(self, *more: str | None) -> Redactor:
        return Redactor([*self._secrets, *more])

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\1{HIDDEN}", text)
        return text


def secret_values(env: Mapping[str, str]) -> list[str]:
    """The values whose names say so, and long ones other than paths."""
    return [
        value
        for name, value in env.items()
        if value.lower() not in ("true", "false", "none")
        if _SECRET_NAME.search(name) or (len(value) >= 12 and not value.startswith(("/", "~")))
    ]
