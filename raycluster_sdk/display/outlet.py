"""Writing to a stream that may be stalled or broken, without holding up the event loop."""

from __future__ import annotations

import collections
import contextlib
import select
import time
from typing import TextIO

# Characters, few enough that a pipe or a terminal that is ready takes them at once.
_PIECE = 256
_MOST_PIECES = 2000
_WAIT_S = 0.02


class Outlet:
    """What the reader is not ready for waits here; of a long backlog, the oldest is dropped."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._backlog: collections.deque[str] = collections.deque(maxlen=_MOST_PIECES)

    def write(self, text: str) -> None:
        stalled = bool(self._backlog)
        self._backlog.extend(text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
        self.flush(wait_s=0 if stalled else _WAIT_S)

    def flush(self, wait_s: float | None = 0) -> bool:
        """Write what the reader takes within `wait_s` seconds, and say whether that was all."""
        began = time.monotonic()
        while self._backlog and self._is_ready(
            None if wait_s is None else max(began + wait_s - time.monotonic(), 0)
        ):
            piece = self._backlog.popleft()
            if self._stream is not None:
                with contextlib.suppress(OSError, ValueError):
                    self._stream.write(piece)
                    self._stream.flush()
        return not self._backlog

    def _is_ready(self, timeout: float | None) -> bool:
        try:
            return self._stream is None or bool(select.select([], [self._stream], [], timeout)[1])
        except (OSError, ValueError, TypeError):
            # It is no file, so there is nothing to wait for.
            return True


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (OSError, ValueError, AttributeError):
        return False
