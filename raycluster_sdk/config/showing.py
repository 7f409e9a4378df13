"""The secrets that a config holds, and its `repr` without them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.config.model import FromEnv
from raycluster_sdk.config.mounts import content_of
from raycluster_sdk.config.python_env import logins_in
from raycluster_sdk.config.redaction import HIDDEN, redact, searchable, secret_params, secret_values
from raycluster_sdk.config.scalars import is_text
from raycluster_sdk.config.serve import document_secrets
from raycluster_sdk.config.storage import secrets_of_uri
from raycluster_sdk.config.variables import values_of

_EXPORTED = re.compile(r"(\w+)=(.*?)(?=,\w+=|,ALL\b|\Z)", re.DOTALL)


def secrets_in(section: Any, secret_env: Sequence[str] = ()) -> Iterator[str]:
    """The passwords, and the secret variables, flags and files, of a section and those in it."""
    secret_env = getattr(section, "secret_env", secret_env)
    for field in attrs.fields(type(section)):
        name, value = field.name, getattr(section, field.name)
        if name == "env":
            callers = [key for key, each in value.items() if isinstance(each, FromEnv)]
            yield from _secret_variables(values_of(value), [*secret_env, *callers])
        elif name.endswith("run_options") and value:
            from raycluster_sdk.config.run_options.translation import variables_in

            yield from _secret_variables(variables_in(value), secret_env)
        elif name == "secret" and value:
            yield section.text
            if section.base64 and is_text(content := content_of(section)):
                yield content.decode()
        elif name.endswith("start_params") or name == "machine":
            yield from secret_params({key.lower(): each for key, each in value.items()}).values()
        elif name == "config":
            yield from document_secrets(value)
        elif name in ("packages", "uv_args"):
            yield from logins_in(value)
        elif name == "shared_storage" and value:
            yield from secrets_of_uri(value)
        elif name in ("ssh_password", "ssh_passphrase") and isinstance(value, str):
            yield value
        else:
            for part in value.values() if isinstance(value, Mapping) else [value]:
                if attrs.has(type(part)):
                    yield from secrets_in(part, secret_env)


def variables_of(section: Any) -> Iterator[tuple[str, str]]:
    """Each variable that a section or one in it sets, in any way, with its value."""
    for field in attrs.fields(type(section)):
        name, value = field.name, getattr(section, field.name)
        if name == "env":
            yield from values_of(value).items()
        elif name.endswith("run_options") and value:
            from raycluster_sdk.config.run_options.translation import variables_in

            yield from variables_in(value).items()
        elif name == "engine_options" and isinstance(value.get("Env"), tuple):
            yield from (str(each).partition("=")[::2] for each in value["Env"])
        elif name == "sbatch":
            yield from _EXPORTED.findall(str(value.get("export", "")))
        else:
            for part in value.values() if isinstance(value, Mapping) else [value]:
                if attrs.has(type(part)):
                    yield from variables_of(part)


def exports_hidden(text: object) -> str:
    """The value of sbatch's `export`, with names alone."""
    return _EXPORTED.sub(rf"\1={HIDDEN}", str(text))


def _secret_variables(env: Mapping[str, str], named: Sequence[str]) -> list[str]:
    return [*secret_values(env), *(env[name] for name in named if name in env)]


def shown_fields(section: Any) -> dict[str, object]:
    """The fields that belong in a section's `repr`, as values that are safe to show."""
    return _fields(section, searchable(secrets_in(section)))


def as_call(section: object, fields: Mapping[str, object]) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in fields.items())
    return f"{type(section).__name__}({arguments})"


class _Verbatim:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _fields(section: Any, secrets: Sequence[str]) -> dict[str, object]:
    shown = {}
    for field in attrs.fields(type(section)):
        if field.repr:
            value = getattr(section, field.name)
            if field.name.endswith("start_params"):
                value = value | dict.fromkeys(secret_params(value), HIDDEN)
            elif field.name == "sbatch" and "export" in value:
                value = value | {"export": exports_hidden(value["export"])}
            elif field.name == "env":
                value = {key: HIDDEN if isinstance(x, str) else x for key, x in value.items()}
            shown[field.name] = _safe(value, secrets)
    return shown


def _safe(value: object, secrets: Sequence[str]) -> object:
    # Each text is redacted by itself, so that a pattern cannot run on into the next field.
    if isinstance(value, str):
        return redact(value, secrets)
    if isinstance(value, tuple):
        return tuple(_safe(item, secrets) for item in value)
    if isinstance(value, Mapping):
        return {_safe(key, secrets): _safe(item, secrets) for key, item in value.items()}
    if attrs.has(type(value)):
        return _Verbatim(as_call(value, _fields(value, secrets)))
    return value
