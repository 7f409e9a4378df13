"""A command for a node, and where its output goes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Literal

import attrs

Sink = Callable[[bytes], Awaitable[None]]
"""Takes a command's output as it comes."""
Where = Literal["auto", "host", "container"]
VersionSource = Literal["running", "installed", "image"]
"""Which Ray and Python `NodeDriver.versions` is asked about."""


async def discard(chunk: bytes) -> None:
    """A sink for output that nobody reads."""


@attrs.frozen(kw_only=True)
class Command:
    """A shell command for `NodeDriver.run`.

    Attributes:
        text: Its bash code.
        env: Variables on top of the node's.
        where: `auto` is where Ray runs; `host` and `container` choose one of them.
        detach: Let it carry on when the call is cancelled.
        stdout: Takes its standard output as it comes.
        stderr: Takes its standard error.
        activate: Whether the config's `activate` runs first.
    """

    text: str = attrs.field(repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    where: Where = "auto"
    detach: bool = False
    stdout: Sink = discard
    stderr: Sink = discard
    activate: bool = True
