"""Long texts that a saved plan would repeat, kept once in a table.

From format 2 on, a plan has a list `texts`. A reason's `before` or `after` may be a number: a
place in that list. An item of the list is a text, or `[count, rest]` for one that begins with so
many characters of the item before it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

# Anything shorter is easier to review where it stands.
_LONG = 1000
_SIDES = ("before", "after")


def fold(body: dict[str, Any]) -> None:
    """Move the long texts of a plan's JSON body into a table."""
    slots = [(reason, side) for reason, side in _slots(body) if len(reason[side] or "") >= _LONG]
    texts = sorted({reason[side] for reason, side in slots})
    table: list[str | tuple[int, str]] = []
    for earlier, text in zip(["", *texts], texts, strict=False):
        count = len(os.path.commonprefix([earlier, text]))  # noqa: RUF071
        table.append((count, text[count:]) if count >= _LONG else text)
    places = {text: place for place, text in enumerate(texts)}
    for reason, side in slots:
        reason[side] = places[reason[side]]
    body["texts"] = table


def unfold(body: dict[str, Any]) -> None:
    """Undo `fold`. A damaged body raises `KeyError`, `TypeError` or `ValueError`."""
    texts: list[str] = []
    if not isinstance(body["texts"], list):
        raise TypeError("its texts are no list")
    for item in body["texts"]:
        match item:
            case str():
                texts.append(item)
            case [int(count), str(rest)] if texts and 0 <= count <= len(texts[-1]):
                texts.append(texts[-1][:count] + rest)
            case _:
                raise ValueError(f"item {len(texts)} of its texts is damaged")
    for reason, side in _slots(body):
        if type(place := reason[side]) is int:
            if not 0 <= place < len(texts):
                raise ValueError(f"it has no text {place}")
            reason[side] = texts[place]


def _slots(body: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for action in body["actions"]:
        for reason in action["reasons"]:
            for side in _SIDES:
                yield reason, side
