"""A step's output, as lines without secrets."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable

from raycluster_sdk.model.secrets import Redactor

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LINE_END = re.compile(rb"[\r\n]+")
_LONGEST_LINE = 16_000
_TAIL_LINES = 40
_TAIL_CHARS = 4000


class StepOutput:
    """A sink that reports whole lines, and keeps the last ones for an error."""

    def __init__(self, report: Callable[[str], None], redact: Redactor) -> None:
        self._report = report
        self._redact = redact
        self._partial = b""
        self._tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)

    async def __call__(self, chunk: bytes) -> None:
        *lines, partial = _LINE_END.split(self._partial + chunk)
        self._partial = partial[-_LONGEST_LINE:]
        for line in lines:
            self._take(line[-_LONGEST_LINE:])

    def finish(self) -> str:
        """Report an unfinished last line, and return the end of the output."""
        partial, self._partial = self._partial, b""
        self._take(partial)
        return "\n".join(self._tail)[-_TAIL_CHARS:]

    def _take(self, line: bytes) -> None:
        if text := self._redact(_COLOUR.sub("", line.decode(errors="replace"))).rstrip():
            self._tail.append(text)
            self._report(text)
