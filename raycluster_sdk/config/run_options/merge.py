"""Laying one Engine API create body over another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

Body = dict[str, Any]

# Each is one command, which a second list cannot extend.
_COMMANDS = ("Cmd", "Entrypoint", "Shell", "Test")
# Of the entries with the same name, the last one counts.
_NAMES: Mapping[str, Callable[[Any], str]] = {
    "Env": lambda entry: str(entry).partition("=")[0],
    "Ulimits": lambda entry: str(entry.get("Name") if isinstance(entry, dict) else entry),
    "Binds": str,
}


def merge_bodies(*bodies: Mapping[str, Any]) -> Body:
    """A deep merge into new, plain containers. Lists are concatenated, except for commands."""
    merged: Body = {}
    for body in bodies:
        merge_into(merged, body)
    return merged


def merge_into(target: Body, body: Mapping[str, Any]) -> None:
    """Like `merge_bodies`, but changes `target`."""
    for key, value in body.items():
        earlier = target.get(key)
        if isinstance(value, Mapping) and isinstance(earlier, dict):
            merge_into(earlier, value)
            continue
        value = _copy(value)
        if isinstance(value, list):
            if isinstance(earlier, list) and key not in _COMMANDS:
                value = earlier + value
            if key in _NAMES:
                value = list({_NAMES[key](entry): entry for entry in value}.values())
        target[key] = value


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return merge_bodies(value)
    return [_copy(entry) for entry in value] if isinstance(value, list | tuple) else value
