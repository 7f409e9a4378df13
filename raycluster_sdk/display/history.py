"""A cluster's history as a table, in text and in HTML."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from raycluster_sdk.display.markup import GREEN, RED, badge, card, muted, table
from raycluster_sdk.display.text import printable

if TYPE_CHECKING:
    from raycluster_sdk.model.history import HistoryEntry

_HEADER = ("time (UTC)", "user", "operation", "ok", "summary")
_NONE = "No changes are recorded."


def history_text(entries: Sequence[HistoryEntry]) -> str:
    rows = [_HEADER, *map(_cells, entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines) if entries else _NONE


def history_html(entries: Sequence[HistoryEntry]) -> str:
    rows = [
        (time, user, operation, badge(outcome, GREEN if each.ok else RED), summary)
        for each in entries
        for time, user, operation, outcome, summary in [_cells(each)]
    ]
    return card("History", "", table(rows, _HEADER)) if rows else card("History", muted(_NONE))


def _cells(entry: HistoryEntry) -> tuple[str, ...]:
    time, outcome = f"{entry.time:%Y-%m-%d %H:%M:%S}", "yes" if entry.ok else "no"
    return tuple(map(printable, (time, entry.user, entry.operation, outcome, entry.summary)))
