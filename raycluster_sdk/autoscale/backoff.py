"""Staying away from what has just failed, for longer each time."""

from __future__ import annotations

import math

from raycluster_sdk.concurrency import now

_LONGEST_S = 300
# Long enough for a slow failure, such as of a setup, to count as a repeat.
_MEMORY_S = 3600


class Backoff:
    def __init__(self) -> None:
        # The length of the latest pause, and its end.
        self._pauses: dict[str, tuple[float, float]] = {}
        self._checked = now()

    def add(self, name: str, first_pause: float) -> bool:
        """Begin a pause, unless one is under way. Tells whether it did."""
        pause, end = self._pauses.get(name, (0, -math.inf))
        if now() < end:
            return False
        pause = min(2 * pause if now() < end + _MEMORY_S else first_pause, _LONGEST_S)
        self._pauses[name] = pause, now() + pause
        return True

    def clear(self) -> None:
        self._pauses.clear()

    def end(self, name: str) -> float:
        """When its latest pause ends; in the far past if it never failed."""
        return self._pauses.get(name, (0, -math.inf))[1]

    def holds(self, name: str) -> bool:
        return now() < self.end(name)

    def just_ended(self) -> list[str]:
        """Those whose pause has ended since the last call."""
        since, self._checked = self._checked, now()
        return [name for name, (_, end) in self._pauses.items() if since < end <= self._checked]
