"""Progress as a live table at the foot of a terminal, drawn by rich.

Only the placing of the frame is done here. rich's `Live` would erase lines that reach the terminal
past `sys.stderr`, such as a log handler's or a child process's, and takes what the program prints
for markup. Here the cursor rests at the frame's top and no mode of the terminal changes, so those
lines stay, and even a killed program leaves the terminal usable.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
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
            shared = stream.screen if isinstance(stream, _StreamProxy) else None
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
        self._console = Console(file=sys.stderr, force_terminal=True, force_jupyter=False)
        self._drawn = False
        # The program has printed part of a line, such as a prompt.
        self._mid_line = False
        self._proxies = {
            name: _StreamProxy(self, stream)
            for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr))
            if is_terminal(stream)
        }
        for name, proxy in self._proxies.items():
            setattr(sys, name, proxy)

    def draw(self) -> None:
        if self._mid_line or not self._outlet.flush():
            return
        width, height = self._size()
        room = max(height - 2, 1)
        each = max(room // len(self.boards), 1)
        lines = [
            line
            for board in self.boards[:room]
            for line in self._render(_parts(board, each), width)[:each]
        ]
        # What bypasses sys.stdout and sys.stderr lands on the empty first line.
        frame = "\n".join(["", *lines, ""])
        self._outlet.write(f"{_ERASE_BELOW}{frame}\x1b[{len(lines) + 1}A")
        self._drawn = True

    def retire(self, board: Board) -> None:
        """Leave the board's last state above the frame, with its errors in full."""
        self.boards.remove(board)
        if not self.boards:
            for name, proxy in self._proxies.items():
                if getattr(sys, name) is proxy:
                    setattr(sys, name, proxy.stream)
        start = "\n" if self._mid_line else ""
        last = "\n".join([*self._render(_parts(board, 2 * _MOST_ROWS), _UNCROPPED), ""])
        self._outlet.write(f"{start}{_ERASE_BELOW}{last}")
        self._drawn = self._mid_line = False

    def before_print(self, text: str) -> None:
        """The program is about to print this. The next drawing goes below it."""
        if self._drawn:
            self._drawn = False
            self._outlet.write(_ERASE_BELOW)
        # The program's own write would wait for the terminal anyway.
        self._outlet.flush(wait_s=None)
        self._mid_line = not text.endswith("\n")

    def _size(self) -> tuple[int, int]:
        with contextlib.suppress(OSError, ValueError):
            width, height = os.get_terminal_size(self._stream.fileno())
            return width or 80, height or 24
        return 80, 24

    def _render(self, parts: Iterable[RenderableType], width: int) -> list[str]:
        # The last column stays free, since terminals differ in when they wrap.
        self._console.size = (max(width - 1, 1), 1)
        with self._console.capture() as capture:
            self._console.print(Group(*parts), no_wrap=True, overflow="crop")
        return capture.get().split("\n")[:-1]


def _parts(board: Board, room: int) -> Iterator[RenderableType]:
    """A board in about `room` lines: its headline, its table, and its latest notices."""
    yield Text.assemble((printable(board.plan.cluster), "bold"), f": {board.headline()}")
    rows, rest = board.visible(min(_MOST_ROWS, max(room - 2 - len(board.notices), 0)))
    yield _table(rows, ended=board.ok is not None)
    if rest:
        yield Text(f"  {'and ' if rows else ''}{rest}", "dim")
    for row in rows if board.ok is not None else ():
        if row.state == "failed":
            yield Text(f"  {printable(row.node)}: {printable(row.message)}", "red")
    for notice in board.notices:
        yield Text(f"  {printable(notice)}", "yellow")


def _table(rows: list[Row], ended: bool) -> Table:
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True, expand=not ended)
    for justify in ("left", "left", "left", "right"):
        table.add_column(justify=justify, no_wrap=True)
    table.add_column(no_wrap=True, overflow="crop", ratio=1)
    for row in rows:
        colour = _STATES.get(row.state, "default")
        message = "" if ended else f"  {printable(row.message)}"
        table.add_row(
            Text(f"{sign(row.kind)} {row.kind}", _KINDS.get(row.kind, "")),
            Text(shorten(printable(row.node), _LONGEST_NAME)),
            ProgressBar(1, row.share, _BAR, complete_style=colour, finished_style=colour),
            Text(row.clock, "dim"),
            Text.assemble(
                (row.activity, colour), (message, "" if row.state == "failed" else "dim")
            ),
        )
    return table


class _StreamProxy:
    """Stands in for a stream, so that what the program prints goes unchanged above the frame."""

    def __init__(self, screen: _Screen, stream: TextIO) -> None:
        self.screen = screen
        self.stream = stream

    def write(self, text: str) -> int:
        with _LOCK:
            if text:
                self.screen.before_print(text)
            return self.stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for text in lines:
            self.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
