"""What a supervisor is given, and what it remembers. Both are JSON with a `format_version`."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

FORMAT_VERSION = 1
KEPT_EVENTS = 200
# Stands for the node's own address in what an apply saves, since a container's may change.
OWN_ADDRESS = "own.address.raycluster.invalid"
T = TypeVar("T", "Orders", "Memory")


@dataclass(frozen=True)
class Orders:
    """What the last apply has left for the node's supervisor."""

    # New with each apply.
    stamp: str
    node: str
    is_head: bool
    restart: bool = False
    idle_s: float | None = None
    max_s: float | None = None
    # How much of `max_s` had passed; None if a head is to go by its own memory.
    age_s: float | None = None
    # False while the node is being set up for the first time, and knows no head.
    has_started: bool = True
    keeps_state: bool = False
    ready_timeout_s: float = 600
    setup_timeout_s: float = 21600
    # The procedures that follow a start, in order, such as `post_start 1` and `on_ready 1`.
    hooks: list[str] = field(default_factory=list)


@dataclass
class Memory:
    """What outlasts a reboot. Callers read it too. Times are Unix times, by the node's clock."""

    stamp: str = ""
    # When `max_s` began to count.
    began: float | None = None
    # When the cluster will end at the latest, and when it will if it stays idle.
    ends: float | None = None
    ends_if_idle: float | None = None
    ended: float | None = None
    reason: str = ""
    # Why it does not do what it should.
    trouble: str = ""
    # The raylet that it last saw, its Ray's session, and the hooks that are owed to those.
    node_id: str = ""
    session: str = ""
    owed: list[str] = field(default_factory=list)
    # On the head, the address from which each worker has called.
    workers: dict[str, str] = field(default_factory=dict)


def dumps(value: Orders | Memory, **more: Any) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **more, **asdict(value)})


def loads(kind: type[T], text: str) -> T:
    """Raises `ValueError` for a text that is damaged, or comes from a later release."""
    try:
        stored = json.loads(text)
        if stored["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {stored['format_version']}")
        return kind(**{x.name: stored[x.name] for x in fields(kind) if x.name in stored})
    except (LookupError, TypeError) as error:
        raise ValueError(f"it is damaged ({error})") from None
