"""Staying away from what has just failed, for longer each time."""

from __future__ import annotations

import math
import time

_LONGEST_S = 300


class Setbacks:
    def __init__(self, first_pause: float) -> None:
        self._first_pause = first_pause
        # The length of the latest pause, and its end.
        self._pauses: dict[str, tuple[float, float]] = {}

    def add(self, name: str) -> bool:
        """Begin a pause, unless one is under way. Tells whether it did."""
        now = time.monotonic()
        pause, end = self._pauses.get(name, (0, -math.inf))
        if now < end:
            return False
        # A slow failure, such as of a long setup, must still count as a repeat.
        pause = min(2 * pause if now < end + 12 * _LONGEST_S else self._first_pause, _LONGEST_S)
        self._pauses[name] = pause, now + pause
        return True

    def end(self, name: str) -> float:
        """When its latest pause ends; in the far past if it never failed."""
        return self._pauses.get(name, (0, -math.inf))[1]

    def holds(self, name: str) -> bool:
        return time.monotonic() < self.end(name)
