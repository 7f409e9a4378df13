"""The changes that were made to a cluster, and the stored form of those."""

from __future__ import annotations

import contextlib
import datetime
import json
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from raycluster_sdk.model.memory import MOST_LINES, decode_line, encode_line
from raycluster_sdk.model.names import digest

# A change is written when it begins, and again when it ends.
MOST_ENTRIES = MOST_LINES // 2


@attrs.frozen
class HistoryEntry:
    """One change to a cluster. It holds no secret.

    Attributes:
        time: When it began, in UTC and by its caller's clock.
        user: Who made it, as `user@machine`, or `supervisor`.
        operation: The call that made it, such as `up`, `scale`, `drain` or `watch`.
        summary: What it changed and, if it failed, why.
        ok: Whether it succeeded. False too while it runs, or if its caller was killed.
    """

    time: datetime.datetime
    user: str
    operation: str
    summary: str
    ok: bool


class History(list[HistoryEntry]):
    """A list of changes, oldest first. Print it, or show it in a notebook, for a table."""

    def __str__(self) -> str:
        from raycluster_sdk.display.history import history_text

        return history_text(self)

    def _repr_html_(self) -> str:
        from raycluster_sdk.display.history import history_html

        return history_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@attrs.frozen
class Edit:
    """One setting that a change took from one value to another, as digests. None is empty."""

    key: str
    before: str
    after: str


@attrs.frozen(kw_only=True)
class Logged:
    """An entry as it is stored."""

    id: str
    # Since 1970.
    microseconds: int
    user: str
    operation: str
    summary: str
    ok: bool = False
    ended: bool = True
    edits: tuple[Edit, ...] = ()

    @property
    def entry(self) -> HistoryEntry:
        time = datetime.datetime.fromtimestamp(self.microseconds / 1e6, datetime.UTC)
        summary = self.summary if self.ended else f"{self.summary}; it has not finished"
        return HistoryEntry(time, self.user, self.operation, summary, self.ok)


def encode_history(entries: Iterable[Logged]) -> bytes:
    return b"".join(map(encode_line, entries))


def decode_history(copies: Iterable[bytes], supervised: Iterable[bytes] = ()) -> list[Logged]:
    """All that any copy has, oldest first. A damaged line is passed over."""
    lines = dict.fromkeys(line for copy in copies for line in copy.splitlines())
    entries = [decode_line(line, Logged, "the cluster's history") for line in lines]
    entries += [_from_supervisor(line) for copy in supervised for line in copy.splitlines()]
    by_id = {each.id: each for each in sorted(filter(None, entries), key=lambda x: x.ended)}
    return sorted(by_id.values(), key=lambda each: each.microseconds)[-MOST_ENTRIES:]


def _from_supervisor(line: bytes) -> Logged | None:
    with contextlib.suppress(ValueError, LookupError, TypeError, OverflowError):
        body = json.loads(line)
        body |= {"id": digest(body, 12), "microseconds": int(body["time"] * 1e6)}
        return decode_line(json.dumps(body).encode(), Logged, "the supervisor's history")
    return None


def undone(edits: Iterable[Edit], history: Sequence[Logged], user: str) -> dict[Logged, list[str]]:
    """The changes of other users that these edits take back, each with the settings concerned."""
    found: dict[Logged, list[str]] = {}
    for edit in edits:
        earlier = [(each, x) for each in history for x in each.edits if x.key == edit.key]
        made = next((each for each, x in reversed(earlier) if x.after == edit.before), None)
        # Files are sent whole, so any others replace what was sent before.
        goes_back = edit.key.startswith("file_mounts[") or any(
            x.before == edit.after for _, x in earlier
        )
        if made and made.user != user and goes_back and edit.key not in found.get(made, ()):
            found.setdefault(made, []).append(edit.key)
    return found
