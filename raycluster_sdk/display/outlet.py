"""Writing to a stream that may be stalled or broken, without holding up the event loop."""

from __future__ import annotations

import collections
import contextlib
import select
from typing import TextIO

# A pipe that is ready takes PIPE_BUF bytes at once, and a character has at most four.
_PIECE = 1024
_MOST_PIECES = 2000


class Outlet:
    """What the reader is not ready for waits here; of a long backlog, the oldest is dropped."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._backlog: collections.deque[str] = collections.deque(maxlen=_MOST_PIECES)

    def write(self, text: str) -> None:
        self._backlog.extend(text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
        self.flush()

    def flush(self) -> bool:
        """Write what can be written now, and say whether that was all."""
        while self._backlog and self._is_ready():
            piece = self._backlog.popleft()
            if self._stream is not None:
                with contextlib.suppress(OSError, ValueError):
                    self._stream.write(piece)
                    self._stream.flush()
        return not self._backlog

    def _is_ready(self) -> bool:
        try:
            return self._stream is None or bool(select.select([], [self._stream], [], 0)[1])
        except (OSError, ValueError, TypeError):
            # It is no file, so there is nothing to wait for.
            return True


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (OSError, ValueError, AttributeError):
        return False
