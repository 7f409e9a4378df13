"""The details that go with a step or a command."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs

if TYPE_CHECKING:
    from raycluster_sdk.model.python_env import Unresolved
    from raycluster_sdk.model.spec import NodeSpec
    from raycluster_sdk.model.state import ForeignRaylet, Node

Sink = Callable[[bytes], Awaitable[None]]
"""Takes a command's output as it comes."""
Where = Literal["auto", "host", "container"]
VersionSource = Literal["running", "installed", "image"]
"""Which Ray and Python `Provider.versions` is asked about."""


async def discard(chunk: bytes) -> None:
    """A sink for output that nobody reads."""


@attrs.frozen(kw_only=True, eq=False)
class Peers:
    """The nodes that take the same step in one apply, for a provider that lets them share work.

    Attributes:
        waiting: Those that have not finished it yet, by name.
        ports: Gives ports that this node may listen on, and that the others should reach.
        shared: For whatever the provider keeps from one of these nodes to the next.
        cleanup: Is closed when none of them is left, or when the apply ends.
    """

    waiting: Mapping[str, NodeSpec] = attrs.field(repr=False)
    ports: Callable[[], Sequence[int]]
    shared: dict[object, Any]
    cleanup: contextlib.AsyncExitStack


@attrs.frozen(kw_only=True)
class StepContext:
    """The details of one step. Most matter to one `Step` alone, which is named first.

    Attributes:
        command: For a step that runs the user's commands, the one to run.
        output: Takes what commands print.
        progress: Takes the bytes done and the total, of a pull or a transfer.
        life: `START`: the id of the GCS state to begin or resume.
        head: `COPY_FROM_HEAD`: where to copy from.
        graceful: `STOP`: let Ray say goodbye. A head that will resume must not, or its workers
            would leave.
        strangers: `EVICT`: the Ray nodes to stop.
        notice: Takes a warning for the user.
        keep_volumes: `REMOVE`: leave the volumes.
        unresolved: `RESOLVE`: the requirements.
        pinned: `RESOLVE`: takes their pins.
        pythons: `BUILD`: the Python versions that will do, the best first.
        found_python: `BUILD`: takes the version that is used.
        together: `ACQUIRE`: all the nodes that ask at this time.
        force: `ACQUIRE`: take over abandoned machines.
        peers: `FILES` and `PULL`: the other nodes that may need the same bytes.
    """

    command: str = attrs.field(default="", repr=False)
    output: Sink = discard
    progress: Callable[[int, int], None] = lambda done, total: None
    life: str = ""
    head: Node | None = None
    graceful: bool = True
    strangers: tuple[ForeignRaylet, ...] = ()
    notice: Callable[[str], None] = lambda message: None
    keep_volumes: bool = False
    unresolved: Unresolved | None = None
    pinned: Callable[[Sequence[str]], None] = lambda pins: None
    pythons: tuple[str, ...] = ()
    found_python: Callable[[str], None] = lambda version: None
    together: tuple[NodeSpec, ...] = ()
    force: bool = False
    peers: Peers | None = None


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
    """A shell command for `Provider.run`.

    Attributes:
        text: Its bash code.
        env: Variables on top of the node's.
        where: `auto` is where Ray runs; `host` and `container` choose one of them.
        detach: Let it carry on when the call is cancelled.
        stdout: Takes its standard output as it comes.
        stderr: Takes its standard error.
        activate: Whether the config's `activate` runs first.
        in_image: Run it in a short-lived container of the wanted image, instead of on the node.
        probe: Set where it is one of the library's checks, which change nothing.
    """

    text: str = attrs.field(repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    where: Where = "auto"
    detach: bool = False
    stdout: Sink = discard
    stderr: Sink = discard
    activate: bool = True
    in_image: bool = False
    probe: Probe | None = None
