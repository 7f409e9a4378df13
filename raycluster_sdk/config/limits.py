"""How large a config may be. Past these, loading stops before it does any other work."""

from __future__ import annotations

from collections.abc import Mapping

from raycluster_sdk.config.findings import Invalid

MAX_BYTES = 2 * 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 200_000
MAX_CHARACTERS = 8_000_000

TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, or contains itself; flatten it"
TOO_MANY = (
    f"holds more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters once aliases are "
    "expanded; move bulky data to a mounted file"
)


def check_size(value: object) -> None:
    """Refuse a value that would be too large to walk. Shared parts count each time."""
    values, characters = 1, 0
    pending = [(value, 1)]
    while pending:
        item, depth = pending.pop()
        if isinstance(item, str):
            characters += len(item)
        elif isinstance(item, Mapping | list | tuple):
            if depth > MAX_DEPTH:
                raise Invalid(TOO_DEEP)
            values += len(item)
            if values <= MAX_VALUES:
                children = [*item, *item.values()] if isinstance(item, Mapping) else item
                pending += [(child, depth + 1) for child in children]
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise Invalid(TOO_MANY)
