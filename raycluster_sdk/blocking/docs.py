"""Giving each blocking call the documentation of its async twin, which is written only once."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_SECTIONS = re.compile(r"^(?:Args|Returns|Yields|Raises):$.*", re.MULTILINE | re.DOTALL)


def documented_like(twin: object) -> Callable[[T], T]:
    """Append the twin's arguments, result and errors to a function's, or a class's, docstrings."""

    def decorate(target: T) -> T:
        sections = _SECTIONS.search(inspect.getdoc(twin) or "")
        own = inspect.getdoc(target) or ""
        if sections and not _SECTIONS.search(own):
            target.__doc__ = f"{own}\n\n{sections[0]}"
        for name, member in vars(target).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                documented_like(getattr(twin, name))(member)
        return target

    return decorate
