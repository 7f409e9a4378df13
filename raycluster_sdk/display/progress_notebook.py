"""Progress as one output of a notebook's cell, updated in place."""

from __future__ import annotations

import sys
import uuid
from typing import Any

from raycluster_sdk.display import markup
from raycluster_sdk.display.board import Board, Row
from raycluster_sdk.display.markup import card, code, meter, muted, note, table, tag, unbroken
from raycluster_sdk.display.text import printable, sign
from raycluster_sdk.events import Event

_MOST_ROWS = 10
_COLOURS = {"done": markup.GREEN, "failed": markup.RED, "working": markup.BLUE}


def notebook_shell() -> Any:
    """IPython's shell, if this process is a kernel."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if getattr(shell, "kernel", None) else None


class NotebookView:
    def __init__(self, board: Board, shell: Any) -> None:
        self._board = board
        self._publisher = shell.display_pub
        self._id = uuid.uuid4().hex
        self._publish(update=False)

    def tell(self, event: Event) -> None:
        """The next drawing shows it."""

    def draw(self) -> None:
        self._publish(update=True)

    def close(self) -> None:
        self.draw()

    def _publish(self, *, update: bool) -> None:
        board = self._board
        plain = printable(f"{board.plan.cluster}: {board.headline()}")
        data = {"text/html": board_html(board), "text/plain": plain}
        self._publisher.publish(data, transient={"display_id": self._id}, update=update)


def board_html(board: Board) -> str:
    rows, rest = board.visible(_MOST_ROWS)
    return card(
        board.plan.cluster,
        muted(board.headline()),
        table(map(_cells, rows)) if rows else "",
        tag("div", muted(f"and {rest}")) if rest else "",
        note(board.notices, markup.YELLOW),
    )


def _cells(row: Row) -> tuple[str, ...]:
    return (
        markup.kind_badge(row.kind, f"{sign(row.kind)} {row.kind}"),
        unbroken(row.node),
        meter(row.share, _COLOURS.get(row.state, markup.GREY), 120),
        unbroken(muted(row.clock)),
        unbroken(row.activity),
        code(row.message) if row.message else "",
    )
