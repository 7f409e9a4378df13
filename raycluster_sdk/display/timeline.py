"""Where an apply spent its time, as one lane of steps for each node."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raycluster_sdk.display import markup
from raycluster_sdk.display.markup import Html, join, muted, table, tag, tint, unbroken
from raycluster_sdk.display.text import duration

if TYPE_CHECKING:
    from raycluster_sdk.updater.result import ApplyResult, Timing

_MOST_LANES = 8
# The share of a lane, in per cent, that a letter of a label needs.
_LETTER = 1.3
_COLOURS = {
    "initialize": markup.PINK,
    "pull": markup.BLUE,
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
    lanes: dict[str, list[Timing]] = collections.defaultdict(list)
    longest: dict[str, float] = {}
    for each in sorted(result.timings, key=lambda each: each.start):
        lanes[each.node].append(each)
        longest[each.step] = max(longest.get(each.step, 0), each.end - each.start)
    if not lanes:
        return Html()
    span = max(result.seconds, *(each.end for each in result.timings)) or 1
    busy = {node: sum(each.end - each.start for each in lane) for node, lane in lanes.items()}
    slowest = set(sorted(busy, key=lambda node: -busy[node])[:_MOST_LANES])
    in_order = dict.fromkeys([*(action.node for action in result.plan.actions), *lanes])
    rows = [
        (unbroken(node), _lane(lanes[node], span), unbroken(muted(duration(busy[node]))))
        for node in in_order
        if node in slowest
    ]
    legend = [
        unbroken(join([_swatch(step), f" {step} ", muted(duration(seconds))]))
        for step, seconds in longest.items()
    ]
    scope = f"The {len(rows)} slowest of {len(lanes)} nodes. " if len(lanes) > len(rows) else ""
    return tag(
        "div",
        table(rows),
        tag("div", muted(f"{scope}Gaps are waits. Longest steps: "), join(legend, Html("&ensp; "))),
        style="margin-top:6px",
    )


def _lane(timings: Sequence[Timing], span: float) -> Html:
    bars, reached = [], 0.0
    for each in timings:
        # Rounded first, so that the parts never add up to more than the lane.
        start, end = (round(seconds / span * 100, 1) for seconds in (each.start, each.end))
        start = max(start, reached)
        if end <= start:
            continue
        bars.append(
            tag(
                "div",
                each.step if end - start > len(each.step) * _LETTER else "",
                title=f"{each.step}: {duration(each.end - each.start)}",
                style=f"float:left;margin-left:{start - reached:.1f}%;width:{end - start:.1f}%;"
                f"height:19px;overflow:hidden;text-align:center;{_shade(each.step)}",
            )
        )
        reached = end
    return tag(
        "div",
        *bars,
        style="width:560px;max-width:55vw;height:19px;line-height:19px;font-size:11px;"
        f"overflow:hidden;background-color:{tint(markup.GREY, 0.1)}",
    )


def _swatch(step: str) -> Html:
    return tag("span", style=f"display:inline-block;width:10px;height:10px;{_shade(step)}")


def _shade(step: str) -> str:
    return f"background-color:{tint(_COLOURS.get(step, markup.GREY), 0.5)}"
