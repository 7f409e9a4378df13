"""The listener behind `progress=True`."""

from __future__ import annotations

import asyncio
import functools
import os
import sys
from collections.abc import Callable

from raycluster_sdk.display.board import Board, View, remark_on
from raycluster_sdk.display.outlet import Outlet, is_terminal
from raycluster_sdk.display.progress_lines import LinesView, line
from raycluster_sdk.display.progress_notebook import NotebookView, notebook_shell
from raycluster_sdk.events import ApplyFinished, ApplyStarted, Event

_DRAW_EVERY_S = 0.25


def progress_listener() -> Callable[[Event], None]:
    """Shows one cluster's applies. It draws from a timer of the loop that it is called on."""
    # Any import of rich happens now, and not in the middle of an apply.
    _fitting_view()
    return _Listener()


class _Listener:
    def __init__(self) -> None:
        self._shown: tuple[Board, View] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, ApplyStarted):
            self._close()
            board = Board(event.plan)
            self._shown = board, _fitting_view()(board)
            self._draw_later(self._shown[1])
        elif self._shown:
            board, view = self._shown
            board.take(event)
            if isinstance(event, ApplyFinished):
                self._close()
            else:
                view.tell(event)
        elif remark := remark_on(event):
            Outlet(sys.stderr).write(line(event.cluster, remark))

    def _draw_later(self, view: View) -> None:
        self._timer = asyncio.get_running_loop().call_later(_DRAW_EVERY_S, self._draw, view)

    def _draw(self, view: View) -> None:
        view.draw()
        self._draw_later(view)

    def _close(self) -> None:
        shown, self._shown = self._shown, None
        if self._timer:
            self._timer.cancel()
        if shown:
            shown[1].close()


def _fitting_view() -> Callable[[Board], View]:
    if shell := notebook_shell():
        return functools.partial(NotebookView, shell=shell)
    if not is_terminal(sys.stderr) or os.environ.get("TERM") in ("dumb", "unknown"):
        return LinesView
    try:
        from raycluster_sdk.display.progress_terminal import TerminalView
    except ImportError:
        return LinesView
    return TerminalView
