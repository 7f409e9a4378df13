"""The supervisor as a service, and what a caller reads from its report."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping

import attrs

from raycluster_sdk.model.service import Service
from raycluster_sdk.supervisor.stored import Memory, loads


@attrs.frozen(kw_only=True)
class Supervisor(Service):
    """The keys of `supervise`, and what an apply knows besides.

    Attributes:
        age_s: How much of `max_hours` is used up, if the head's supervisor cannot know that.
        awaits_head: A worker's only counts as started once the head's has answered it.
    """

    name = "supervisor"
    restart: bool = False
    idle_minutes: float | None = None
    max_hours: float | None = None
    age_s: float | None = None
    awaits_head: bool = False

    @property
    def at_boot(self) -> bool:
        return True

    @property
    def needs_boot(self) -> bool:
        return self.restart

    @property
    def can_end(self) -> bool:
        return bool(self.idle_minutes or self.max_hours)

    def recorded(self) -> Mapping[str, object]:
        return {key: value for key, value in attrs.asdict(self).items() if value}


def memory_of(report: str) -> Memory:
    """What a supervisor remembers; nothing, if that cannot be read."""
    try:
        return loads(Memory, report)
    except ValueError:
        return Memory()


@functools.lru_cache(maxsize=64)
def ending_of(report: str) -> str:
    """When and why a supervisor ended its node; empty if it has not."""
    memory = memory_of(report)
    if memory.ended is None:
        return ""
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(memory.ended))
    return f"it ended itself at {when}, as {memory.reason}"
