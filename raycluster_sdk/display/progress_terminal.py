"""Progress as a live table at the foot of a terminal, laid out by rich.

rich's `Live` cannot be shared by displays that end in any order, and takes what the program prints
meanwhile for markup. So the frame is placed here. The cursor rests at the frame's top and no mode
of the terminal changes, so even a killed program leaves the terminal usable.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from raycluster_sdk.display.board import Board, Row
from raycluster_sdk.display.outlet import Outlet, is_terminal
from raycluster_sdk.display.text import printable, shorten, sign
from raycluster_sdk.events import Event

_ERASE_BELOW = "\x1b[J"
_MOST_ROWS = 12
_BAR = 16
_UNCROPPED = 10_000
_LONGEST_NAME = 32
_KINDS = {
    "sync": "blue",
    "create": "green",
    "restart": "yellow",
    "reinit": "yellow",
    "replace": "red",
    "remove": "red",
}
_STATES = {"done": "green", "failed": "red", "working": "cyan"}
# Clusters on the loops of several threads share the terminal.
_LOCK = threading.RLock()


class TerminalView:
    def __init__(self, board: Board) -> None:
        self._board = board
        with _LOCK:
            stream: object = sys.stderr
            shared = stream.screen if isinstance(stream, _Aside) else None
            self._screen = shared if shared and shared.boards else _Screen()
            self._screen.boards.append(board)
            self.draw()

    def tell(self, event: Event) -> None:
        """The next drawing shows it."""

    def draw(self) -> None:
        with _LOCK:
            if self._screen.boards[0] is self._board:
                self._screen.draw()

    def close(self) -> None:
        with _LOCK:
            self._screen.retire(self._board)


class _Screen:
    """The frame of all applies under way. While there are any, `sys.stderr` leads here."""

    def __init__(self) -> None:
        self.boards: list[Board] = []
        self._stream = sys.stderr
        self._outlet = Outlet(sys.stderr)
        self._console = Console(file=io.StringIO(), force_terminal=True, force_jupyter=False)
        encoding = (sys.stderr.encoding or "").lower()
        self._bar = "━─" if encoding.startswith("utf") else "#-"
        self._drawn = False
        # The program has printed part of a line, such as a prompt.
        self._mid_line = False
        self._asides = {
            name: _Aside(self, stream)
            for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr))
            if is_terminal(stream)
        }
        for name, aside in self._asides.items():
            setattr(sys, name, aside)

    def draw(self) -> None:
        if self._mid_line or not self._outlet.flush():
            return
        width, height = self._size()
        room = max(height - 2, 1)
        each = room // len(self.boards)
        lines = [line for board in self.boards[:room] for line in self._lines(board, max(each, 1))]
        # What bypasses sys.stdout and sys.stderr lands on the empty first line.
        frame = self._render([Text(), *lines], width)
        self._outlet.write(f"{_ERASE_BELOW}{frame}\x1b[{len(lines) + 1}A")
        self._drawn = True

    def retire(self, board: Board) -> None:
        """Leave the board's last state above the frame, with its errors in full."""
        self.boards.remove(board)
        if not self.boards:
            for name, aside in self._asides.items():
                if getattr(sys, name) is aside:
                    setattr(sys, name, aside.stream)
        start = "\n" if self._mid_line else ""
        last = self._render(self._lines(board, 2 * _MOST_ROWS), _UNCROPPED)
        self._outlet.write(f"{start}{_ERASE_BELOW}{last}")
        self._drawn = self._mid_line = False

    def make_way(self, text: str) -> None:
        """The program is about to print this. The next drawing goes below it."""
        if self._drawn:
            self._drawn = False
            self._outlet.write(_ERASE_BELOW)
        # The program's own write would wait for the terminal anyway.
        self._outlet.flush(patience=None)
        self._mid_line = not text.endswith("\n")

    def _size(self) -> tuple[int, int]:
        with contextlib.suppress(OSError, ValueError):
            width, height = os.get_terminal_size(self._stream.fileno())
            return width or 80, height or 24
        return 80, 24

    def _lines(self, board: Board, room: int) -> list[Text]:
        title = (printable(board.plan.cluster), "bold")
        lines = [Text.assemble(title, f": {board.headline()}")]
        rows, rest = board.visible(min(_MOST_ROWS, max(room - 2 - len(board.notices), 0)))
        lines += self._table(rows)
        if rest:
            lines.append(Text(f"  {'and ' if rows else ''}{rest}", "dim"))
        lines += [Text(f"  {printable(notice)}", "yellow") for notice in board.notices]
        return lines[:room]

    def _table(self, rows: list[Row]) -> Iterator[Text]:
        names = [shorten(printable(row.node), _LONGEST_NAME) for row in rows]
        width = max(map(cell_len, names), default=0)
        for row, name in zip(rows, names, strict=True):
            filled, colour = round(row.share * _BAR), _STATES.get(row.state, "")
            yield Text.assemble(
                (f"  {sign(row.kind)} {row.kind:<7}  ", _KINDS.get(row.kind, "")),
                name + " " * (width - cell_len(name) + 2),
                (self._bar[0] * filled, colour),
                (self._bar[1] * (_BAR - filled), "dim"),
                (f" {row.clock:>7}  ", "dim"),
                (row.activity, colour),
                (f"  {printable(row.said)}", "" if row.state == "failed" else "dim"),
            )

    def _render(self, lines: Iterable[Text], width: int) -> str:
        # The last column stays free, since terminals differ in when they wrap.
        self._console.size = (max(width - 1, 1), 1)
        with self._console.capture() as capture:
            self._console.print(Text("\n").join(lines), no_wrap=True, overflow="crop")
        return capture.get()


class _Aside:
    """Stands in for a stream, so that what the program prints goes unchanged above the frame."""

    def __init__(self, screen: _Screen, stream: TextIO) -> None:
        self.screen = screen
        self.stream = stream

    def write(self, text: str) -> int:
        with _LOCK:
            if text:
                self.screen.make_way(text)
            return self.stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for text in lines:
            self.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
