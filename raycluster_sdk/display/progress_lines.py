"""Progress as plain lines, for pipes and log files."""

from __future__ import annotations

import sys
import time

from raycluster_sdk import events
from raycluster_sdk.display.board import Board, remark_on
from raycluster_sdk.display.outlet import Outlet
from raycluster_sdk.display.text import plan_summary, printable

# An apply with more nodes gets a tally now and then, in place of a line for each step.
_MOST_NODES = 20
_MOST_TROUBLES = 20
_REPEAT_S = 5


class LinesView:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._outlet = Outlet(sys.stderr)
        self._by_node = len(board.rows) <= _MOST_NODES
        self._troubles = 0
        self._tallied = time.monotonic()
        self._moved_at: dict[str, float] = {}
        if board.rows:
            self._say(plan_summary(board.plan).removesuffix("."))

    def tell(self, event: events.Event) -> None:
        row = self._board.rows.get(event.node)
        if remark := remark_on(event):
            self._complain(remark)
        elif row and isinstance(event, events.ActionFailed):
            self._complain(f"{row.node}: {row.kind} failed: {row.message}")
        elif not row or not self._by_node:
            return
        elif isinstance(event, events.StepStarted):
            self._moved_at.pop(row.node, None)
            self._say(f"{row.node}: {row.step}")
        elif isinstance(event, events.Progress) and event.done:
            last = self._moved_at.get(row.node)
            if last is None or time.monotonic() - last >= _REPEAT_S:
                self._moved_at[row.node] = time.monotonic()
                self._say(f"{row.node}: {row.activity}")
        elif isinstance(event, events.ActionFinished):
            self._say(f"{row.node}: {row.kind} done" + (f" in {row.clock}" if row.clock else ""))

    def draw(self) -> None:
        self._outlet.flush()
        if not self._by_node and time.monotonic() - self._tallied >= _REPEAT_S:
            self._tallied = time.monotonic()
            self._say(f"{self._board.headline()} ({self._board.visible(0)[1]})")

    def close(self) -> None:
        if self._troubles > _MOST_TROUBLES:
            self._say(f"{self._troubles - _MOST_TROUBLES} more failures and notices are in the log")
        self._say(self._board.headline())

    def _complain(self, text: str) -> None:
        self._troubles += 1
        if self._troubles <= _MOST_TROUBLES:
            self._say(text)

    def _say(self, text: str) -> None:
        self._outlet.write(line(self._board.plan.cluster, text))


def line(cluster: str, text: str) -> str:
    return printable(f"[{cluster}] {text}") + "\n"
