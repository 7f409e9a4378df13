"""HTML in which every string is text, unless it was built here.

Styles are inline, since notebooks strip <style>. Text takes the theme's colour and our colours are
translucent, so one output suits light and dark themes.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from raycluster_sdk.display.text import printable

GREY = "128,128,128"
BLUE = "56,139,253"
GREEN = "46,170,80"
YELLOW = "222,184,20"
ORANGE = "245,125,30"
RED = "240,62,62"
PURPLE = "163,113,247"
TEAL = "20,184,184"
PINK = "232,96,176"

_KINDS = {
    "hook": GREY,
    "sync": BLUE,
    "service": BLUE,
    "deploy": BLUE,
    "create": GREEN,
    "restart": YELLOW,
    "reinit": ORANGE,
    "replace": RED,
    "remove": RED,
    "stop": YELLOW,
}
_CELL = "text-align:left;vertical-align:top;padding:3px 14px 3px 0;border:0;max-width:none"
_CODE = "font-family:monospace;font-size:12px;line-height:1.3;color:inherit"
_LONGEST_UNBROKEN = 40
_CLEAR = "background-color:transparent"


class Html(str):
    """Markup, which is not escaped again."""


def join(parts: Iterable[str], between: str = "") -> Html:
    return Html(_escape(between).join(map(_escape, parts)))


def tag(name: str, *content: str, **attributes: str) -> Html:
    given = "".join(f' {key}="{_escape(text)}"' for key, text in attributes.items() if text)
    return Html(f"<{name}{given}>{join(content)}</{name}>")


def card(title: str, beside: str, *body: str) -> Html:
    # Without these classes, MathJax typesets what lies between two dollar signs.
    attributes = {"class": "tex2jax_ignore mathjax_ignore"}
    return tag(
        "div",
        tag("div", tag("b", title), " ", beside, style="margin-bottom:4px"),
        *body,
        style="font-size:13px;line-height:1.5;margin:4px 0;max-width:960px;word-wrap:break-word",
        **attributes,
    )


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> Html:
    def row(name: str, cells: Iterable[str]) -> Html:
        style = f"{_CLEAR};border-top:1px solid {tint(GREY, 0.25)}"
        return tag("tr", *(tag(name, cell, style=_CELL) for cell in cells), style=style)

    return tag(
        "table",
        row("th", map(muted, header)) if header else "",
        *(row("td", cells) for cells in rows),
        style="border-collapse:collapse;table-layout:auto;margin:0;font-size:13px;color:inherit",
    )


def tint(colour: str, strength: float) -> str:
    return f"rgba({colour},{strength})"


def badge(text: str, colour: str) -> Html:
    return tag(
        "span",
        text,
        style=f"background-color:{tint(colour, 0.22)};border:1px solid {tint(colour, 0.8)};"
        "border-radius:4px;padding:0 6px;white-space:nowrap",
    )


def kind_badge(kind: str, label: str) -> Html:
    return badge(label, _KINDS[kind])


def note(lines: Sequence[str], colour: str) -> Html:
    if not lines:
        return Html()
    return tag(
        "div",
        *(tag("div", line) for line in lines),
        style=f"border-left:3px solid {tint(colour, 0.9)};background-color:{tint(colour, 0.12)};"
        "padding:2px 8px;margin-top:4px",
    )


def muted(text: str) -> Html:
    return tag("span", text, style="opacity:0.72")


def unbroken(text: str) -> Html:
    return tag("span", text, style="white-space:nowrap")


def code(text: str, colour: str = "") -> Html:
    shade = f"background-color:{tint(colour, 0.18)};padding:1px 3px" if colour else _CLEAR
    wrap = "pre" if len(text) <= _LONGEST_UNBROKEN else "pre-wrap;word-break:break-word"
    return tag("code", text, style=f"{_CODE};padding:0;{shade};white-space:{wrap}")


def block(lines: Iterable[str], *, wrap: bool = True) -> Html:
    style = (
        f"{_CODE};{_CLEAR};margin:2px 0;padding:0;max-height:320px;overflow:auto;"
        f"white-space:{'pre-wrap' if wrap else 'pre'}"
    )
    return tag("pre", join(lines, Html("\n")), style=style)


def folded(summary: str, *content: str) -> Html:
    return tag(
        "details", tag("summary", summary, style="cursor:pointer;display:list-item"), *content
    )


def meter(share: float, colour: str = BLUE, pixels: int = 48) -> Html:
    width = min(max(share, 0), 1) * 100
    style = f"height:7px;width:{width:.0f}%;background-color:{tint(colour, 0.9)}"
    return tag(
        "div",
        tag("div", style=style),
        style=f"display:inline-block;width:{pixels}px;background-color:{tint(GREY, 0.25)}",
    )


def _escape(text: str) -> str:
    return text if isinstance(text, Html) else html.escape(printable(text))
