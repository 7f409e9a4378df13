"""Where an apply spent its time, in lanes: one for each node or, of many, for each step."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.display import markup
from raycluster_sdk.display.markup import Html, join, muted, table, tag, tint, unbroken
from raycluster_sdk.display.text import counted, duration

if TYPE_CHECKING:
    from raycluster_sdk.model.result import ApplyResult, Timing

_MOST_LANES = 10
_SLOWEST = 3
_SLOTS = 200
# The share of a lane, in per cent, that a letter of a label needs.
_LETTER = 1.5
_COLOURS = {
    "initialize": markup.PINK,
    "pull": markup.BLUE,
    "build": markup.BLUE,
    "container": markup.PURPLE,
    "resume": markup.PURPLE,
    "files": markup.TEAL,
    "setup": markup.ORANGE,
    "start": markup.GREEN,
    "drain": markup.YELLOW,
    "evict": markup.RED,
    "stop": markup.RED,
}


def timeline(result: ApplyResult) -> Html:
    by_node: dict[str, list[Timing]] = {action.node: [] for action in result.plan.actions}
    by_step: dict[str, list[Timing]] = collections.defaultdict(list)
    for each in sorted(result.timings, key=lambda each: each.start):
        by_node.setdefault(each.node, []).append(each)
        by_step[each.step].append(each)
    if not by_step:
        return Html()
    span = max(result.seconds, *(each.end for each in result.timings)) or 1
    nodes = [node for node, timings in by_node.items() if timings]
    rows, caption = [], "Gaps are waits."
    if len(nodes) > _MOST_LANES:
        rows = [
            _row(f"{step} on {counted(len(timings), 'node')}", _merged(timings), span)
            for step, timings in by_step.items()
        ]
        nodes = sorted(nodes, key=lambda node: -_busy(by_node[node]))[:_SLOWEST]
        caption = f"Each step, then the {_SLOWEST} slowest nodes."
    rows += [_row(node, by_node[node], span) for node in nodes]
    legend = [
        unbroken(join([_swatch(step), f" {step} ", muted(duration(max(map(_length, timings))))]))
        for step, timings in by_step.items()
        if _busy(timings) >= span / _SLOTS / 2
    ]
    return tag(
        "div",
        table(rows),
        tag("div", muted(f"{caption} Longest: "), join(legend, Html("&ensp; "))),
        style="margin-top:6px",
    )


def _merged(timings: Sequence[Timing]) -> list[Timing]:
    """The stretches in which any node was at this step."""
    stretches = [timings[0]]
    for each in timings[1:]:
        last = stretches[-1]
        if each.start > last.end:
            stretches.append(each)
        elif each.end > last.end:
            stretches[-1] = attrs.evolve(last, end=each.end)
    return stretches


def _length(timing: Timing) -> float:
    return timing.end - timing.start


def _busy(timings: Sequence[Timing]) -> float:
    return sum(map(_length, timings))


def _row(label: str, timings: Sequence[Timing], span: float) -> tuple[str, ...]:
    return unbroken(label), _lane(timings, span), unbroken(muted(duration(_busy(timings))))


def _lane(timings: Sequence[Timing], span: float) -> Html:
    # Whole slots, so that the parts add up, and a lane has few of them however many steps ran.
    slots: list[str] = [""] * _SLOTS
    for each in timings:
        start, end = (round(seconds / span * _SLOTS) for seconds in (each.start, each.end))
        slots[start:end] = [each.step] * (end - start)
    bars, gap = [], 0.0
    for step, run in itertools.groupby(slots):
        width = len(list(run)) * 100 / _SLOTS
        if step:
            label = step if width > len(step) * _LETTER else ""
            style = f"float:left;margin-left:{gap:g}%;width:{width:g}%;height:19px;{_shade(step)}"
            bars.append(tag("div", label, title=step, style=style))
        gap = 0 if step else width
    return tag(
        "div",
        *bars,
        style="width:520px;max-width:55vw;height:19px;line-height:19px;font-size:11px;"
        "text-align:center;white-space:nowrap;overflow:hidden;"
        f"background-color:{tint(markup.GREY, 0.1)}",
    )


def _swatch(step: str) -> Html:
    return tag("span", style=f"display:inline-block;width:10px;height:10px;{_shade(step)}")


def _shade(step: str) -> str:
    return f"background-color:{tint(_COLOURS.get(step, markup.GREY), 0.5)}"
