"""How large a config, and the cluster that it describes, may be."""

from __future__ import annotations

from collections.abc import Mapping

from raycluster_sdk.config.findings import Invalid

# Past these, loading stops before it does any other work.
MAX_BYTES = 2 * 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 200_000
MAX_CHARACTERS = 8_000_000

# Over all groups. A plan holds every node, and at this size takes seconds to make.
MAX_WORKERS = 100_000
MAX_LOCAL_WORKERS = 10_000
# Linux's limit on one argument or variable, with its closing NUL.
MAX_ARGUMENT = 128 * 1024
# What we join into one argument, which leaves room for our own part of it.
MAX_JOINED = MAX_ARGUMENT - 1024
# Linux usually allows 2 MiB for variables and arguments together; the rest is for the host and Ray.
MAX_ENVIRONMENT = 2 * 1024 * 1024 - 64 * 1024
MAX_PATH = 4095
# Ray keeps a drain's deadline in milliseconds, in 64 bits.
MAX_DRAIN_S = 9e15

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
