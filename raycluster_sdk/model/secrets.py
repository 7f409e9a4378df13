"""Keeping secrets out of plans, events, errors, logs and records."""

from __future__ import annotations

from collections.abc import Iterable

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.redaction import HIDDEN, SecretIndex, is_secret, redact, secret_values
from raycluster_sdk.config.showing import secrets_in

__all__ = ["HIDDEN", "Redactor", "is_secret", "secret_values"]


class Redactor:
    """A function from text to the same text with `<hidden>` in the place of each secret.

    It hides the secrets that it knows, however they are quoted, and whatever is written like one.
    Its result is for display, and must never feed a decision.

    Args:
        secrets: The texts to hide. None, and lines of fewer than 4 characters, are passed over.
    """

    def __init__(self, secrets: Iterable[str | None] = ()) -> None:
        self._index = SecretIndex(secrets)

    @classmethod
    def of(cls, config: ClusterConfig, *more: str | None) -> Redactor:
        """A redactor that knows the secrets of `config`, and `more`."""
        return cls([*more, *secrets_in(config)])

    def plus(self, *more: str | None) -> Redactor:
        """A redactor that knows `more` as well."""
        return Redactor([*self._index.secrets, *more])

    def __call__(self, text: str) -> str:
        return redact(text, self._index.suspects(text))
