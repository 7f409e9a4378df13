"""How far an apply has come, worked out from its events."""

from __future__ import annotations

import collections
import time
from typing import TYPE_CHECKING, Literal, Protocol

import attrs

from raycluster_sdk import events
from raycluster_sdk.display.text import about, counted, duration, gist, shorten

if TYPE_CHECKING:
    from raycluster_sdk.model.plan import Plan

State = Literal["failed", "working", "waiting", "unfinished", "done"]

# When not all rows fit, those in the first states are shown.
_STATES: tuple[State, ...] = ("failed", "working", "waiting", "unfinished", "done")
_MOST_NOTICES = 3


@attrs.define
class Row:
    node: str
    kind: str
    steps: int
    state: State = "waiting"
    step: str = ""
    steps_done: int = 0
    step_began: float = 0
    # The time spent in finished steps.
    seconds: float = 0
    # Bytes done and in all, during a pull or a transfer.
    moved: tuple[int, int] = (0, 0)
    # The step's latest line of output, or the error.
    message: str = ""

    @property
    def share(self) -> float:
        if self.state == "done":
            return 1
        done, total = self.moved
        return (self.steps_done + (min(done / total, 1) if total else 0)) / max(self.steps, 1)

    @property
    def activity(self) -> str:
        if self.state != "working":
            return self.state
        done, total = self.moved
        if not done and not total:
            return self.step
        return f"{self.step} {_size(done)}" + (f" of {_size(total)}" if total else "")

    @property
    def clock(self) -> str:
        running = time.monotonic() - self.step_began if self.state == "working" else 0
        return duration(self.seconds + running) if self.step else ""


class Board:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.rows = {each.node: Row(each.node, each.kind, len(each.steps)) for each in plan.actions}
        self.notices: collections.deque[str] = collections.deque(maxlen=_MOST_NOTICES)
        # None until the apply has ended.
        self.ok: bool | None = None
        self._began = time.monotonic()

    def take(self, event: events.Event) -> None:
        if isinstance(event, events.ApplyFinished):
            self.ok = event.ok
            for each in self.rows.values():
                if each.state in ("working", "waiting"):
                    each.state, each.message = "unfinished", ""
        elif remark := remark_on(event):
            self.notices.append(remark)
        elif row := self.rows.get(event.node):
            _advance(row, event)

    def headline(self) -> str:
        """What goes beside the cluster's name."""
        if not self.rows and self.ok is not False:
            return "no changes"
        counts = collections.Counter(row.state for row in self.rows.values())
        tally = f"{counts['done']} of {counted(len(self.rows), 'node')} done"
        if counts["failed"]:
            tally += f", {counts['failed']} failed"
        elapsed = duration(time.monotonic() - self._began)
        if self.ok is None:
            return f"{tally}, {elapsed}"
        return f"{'finished in' if self.ok else 'stopped after'} {elapsed}, {tally}"

    def visible(self, most: int) -> tuple[list[Row], str]:
        """The rows that matter most, in the plan's order, and a count of the others."""
        rows = list(self.rows.values())
        ranked = sorted(rows, key=lambda row: (_STATES.index(row.state), row.step_began))
        failed = sum(row.state == "failed" for row in rows)
        if self.ok is None and failed > most // 2:
            # Failures must not crowd out the work that goes on.
            ranked = ranked[: most // 2] + ranked[failed:] + ranked[most // 2 : failed]
        chosen = {row.node for row in ranked[:most]}
        others = collections.Counter(
            f"at {row.step}" if row.state == "working" else row.state for row in ranked[most:]
        )
        rest = ", ".join(f"{count} {what}" for what, count in others.items())
        return [row for row in rows if row.node in chosen], rest


class View(Protocol):
    """Shows one board, from the start of its apply to the end."""

    def tell(self, event: events.Event) -> None:
        """The board has just taken this event."""

    def draw(self) -> None:
        """Called a few times a second."""

    def close(self) -> None:
        """Show the outcome, and let go of everything."""


def remark_on(event: events.Event) -> str:
    """The words for an event that is no part of a node's action; empty for the others."""
    match event:
        case events.Notice():
            return gist(about(event.node, event.message))
        case events.Scaled():
            return f"scaled {event.group} from {event.before} to {event.after}"
        case events.UnmetDemand():
            return shorten(f"no worker can give {', '.join(map(str, event.shapes))}")
    return ""


def _advance(row: Row, event: events.Event) -> None:
    match event:
        case events.StepStarted():
            row.state, row.step, row.step_began = "working", event.step, time.monotonic()
        case events.StepFinished():
            row.state, row.moved, row.message = "waiting", (0, 0), ""
            row.steps_done += 1
            row.seconds += event.seconds
        case events.Progress():
            row.moved = event.done, event.total
        case events.Output():
            row.message = shorten(event.line)
        case events.ActionFinished():
            row.state = "done"
        case events.ActionFailed():
            if row.state == "working":
                row.seconds += time.monotonic() - row.step_began
            row.state, row.message = "failed", gist(event.error).removeprefix(f"{row.node}: ")


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
