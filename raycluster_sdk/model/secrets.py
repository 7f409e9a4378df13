"""Keeping secrets out of plans, events, errors, logs and records."""

from __future__ import annotations

from collections.abc import Iterable

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.redaction import (
    HIDDEN,
    SecretIndex,
    is_harmless,
    is_secret,
    name_value,
    redact,
    searchable,
    secret_values,
)
from raycluster_sdk.config.showing import secrets_in, variables_of

__all__ = ["HIDDEN", "Redactor", "is_secret", "secret_values"]


class Redactor:
    """A function from text to the same text with `<hidden>` in the place of each secret.

    It hides the secrets that it knows, however they are quoted, and whatever is written like one.
    Its result is for display, and must never feed a decision.

    Args:
        secrets: The texts to hide. None, and lines of fewer than 4 characters, are passed over.
        variables: Names with their values. Nobody can tell which of them are secrets, so each value
            but a path or a switch gives way to its name, as `<NAME>`.
    """

    def __init__(
        self, secrets: Iterable[str | None] = (), variables: Iterable[tuple[str, str]] = ()
    ) -> None:
        self._index = SecretIndex(secrets)
        self._names = {
            line: name
            for name, value in variables
            for line in searchable([value])
            if not is_harmless(name, line)
        }
        self._values = SecretIndex(self._names.keys() - self._index.secrets)

    @classmethod
    def of(cls, config: ClusterConfig, *more: str | None) -> Redactor:
        """A redactor that knows the secrets and the variables of `config`, and `more`."""
        return cls([*more, *secrets_in(config)], variables_of(config))

    def plus(self, *more: str | None) -> Redactor:
        """A redactor that knows `more` as well."""
        variables = ((name, value) for value, name in self._names.items())
        return Redactor([*self._index.secrets, *more], variables)

    def __call__(self, text: str) -> str:
        text = redact(text, self._index.suspects(text))
        for value in self._values.suspects(text):
            text = name_value(text, value, self._names[value])
        return text
