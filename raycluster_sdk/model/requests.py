"""The details that go with a step or a command."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import attrs

if TYPE_CHECKING:
    from raycluster_sdk.model.python_env import Unresolved
    from raycluster_sdk.model.spec import NodeSpec
    from raycluster_sdk.model.state import ForeignRaylet, Node

# Takes output as it comes.
Sink = Callable[[bytes], Awaitable[None]]
Where = Literal["auto", "host", "container"]
VersionSource = Literal["running", "installed", "image"]


async def discard(chunk: bytes) -> None:
    """A sink for output that nobody reads."""


@attrs.frozen(kw_only=True)
class StepContext:
    # For a step that runs the user's commands, the one to run.
    command: str = attrs.field(default="", repr=False)
    # Takes what commands print.
    output: Sink = discard
    # Takes the bytes done and the total, of a pull or a transfer.
    progress: Callable[[int, int], None] = lambda done, total: None
    # START: the life of Ray's state to begin or resume.
    life: str = ""
    # COPY_FROM_HEAD: where to copy from.
    head: Node | None = None
    # STOP: let Ray say goodbye. A head that will resume must not, or its workers would leave.
    graceful: bool = True
    # EVICT: the Ray nodes to stop.
    strangers: tuple[ForeignRaylet, ...] = ()
    # Takes a warning for the user.
    notice: Callable[[str], None] = lambda message: None
    # REMOVE: leave the volumes.
    keep_volumes: bool = False
    # RESOLVE: the requirements, and what takes their pins.
    unresolved: Unresolved | None = None
    pinned: Callable[[Sequence[str]], None] = lambda pins: None
    # BUILD: the Python versions that will do, the best first, and what takes the one that is found.
    pythons: tuple[str, ...] = ()
    found_python: Callable[[str], None] = lambda version: None
    # ACQUIRE: all the nodes that ask at this time, and whether to take over abandoned machines.
    together: tuple[NodeSpec, ...] = ()
    force: bool = False


@attrs.frozen
class Probe:
    """The question that one of the library's own commands asks, for providers that run no shell.

    Attributes:
        kind: `host` for tools and limits, `ray` for the installed Ray, `listen` to hold ports
            open until cancelled, `dial` to connect to them, and `records` to read all clusters'.
        targets: The addresses and ports to listen on or to dial.
    """

    kind: Literal["host", "ray", "listen", "dial", "records"]
    targets: tuple[tuple[str, int], ...] = ()


@attrs.frozen(kw_only=True)
class Command:
    """A shell command that the caller wants run."""

    text: str = attrs.field(repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    where: Where = "auto"
    # Let the command carry on when the call is cancelled.
    detach: bool = False
    stdout: Sink = discard
    stderr: Sink = discard
    # Whether the config's `activate` runs first.
    activate: bool = True
    # Run in a short-lived container of the wanted image, instead of on the node.
    in_image: bool = False
    # Set where the command is one of the library's checks, which change nothing.
    probe: Probe | None = None
