"""The front door: a proxy on the head's host that owns Serve's public address."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import attrs

from raycluster_sdk.model.facts import Target
from raycluster_sdk.model.service import Launcher, Service
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node

FULL_WEIGHT = 100
MOST_BACKENDS = 4


@attrs.frozen(kw_only=True)
class FrontDoor(Service):
    """Where the door listens, and whether it is to come back from a reboot."""

    name = "door"
    host: str
    port: int
    restart: bool = False

    @property
    def at_boot(self) -> bool:
        return self.restart

    @property
    def needs_boot(self) -> bool:
        return self.restart


@attrs.frozen
class Backend:
    """One head's Serve proxy, behind the door.

    Attributes:
        side: Tells it from another head on the same host.
        address: Its host and port, as the door sees them.
        weight: Its share of new requests, from 0 to 100.
        open: The requests, streams and WebSockets that it is answering. Setting it has no effect.
    """

    side: str
    address: Target
    weight: int
    open: int = 0


@attrs.frozen(kw_only=True)
class DoorState:
    """A door that a host has.

    Attributes:
        address: Where it listens.
        running: Whether it answers.
        launcher: What starts it.
        backends: Where it sends requests.
    """

    address: Target
    running: bool
    launcher: Launcher = Launcher.PROCESS
    backends: tuple[Backend, ...] = ()


@attrs.frozen
class Answer:
    """What came of one request to a Serve proxy.

    Attributes:
        status: The HTTP status; None if none came.
        text: The start of the body, or why nothing came.
    """

    status: int | None
    text: str = attrs.field(default="", repr=False)

    @property
    def from_replica(self) -> bool:
        """Whether an application answered, in any way, and not the proxy in its place."""
        no_route = self.status == 404 and "/-/routes" in self.text
        return self.status not in (None, 408, 503) and not no_route


class Door(Protocol):
    """The front door of one head's host. It outlives that head's Ray and its container."""

    async def state(self) -> DoorState | None:
        """Look at the door, if there is one."""

    async def check(self) -> None:
        """Raise `ConfigError` if the door could not be installed. This changes nothing."""

    async def open(
        self, wanted: FrontDoor, launcher: Launcher, backends: Sequence[Backend]
    ) -> None:
        """Make the `wanted` door run under the `launcher`, with these `backends`."""

    async def set_backends(self, backends: Sequence[Backend]) -> None:
        """Send new requests to these `backends`, also after a restart. Open ones go on."""

    async def ask(self, address: Target, path: str, seconds: float) -> Answer:
        """Send a GET for `path` to `address` from where the door is, and wait `seconds` for it."""

    async def forward(self) -> Target:
        """Open a way from this machine to the door. `NotRunningError` if it does not run."""

    async def remove(self) -> None:
        """Stop the door, and delete its files."""


def side_of(spec: NodeSpec) -> str:
    """The name of a head among the door's backends."""
    return spec.side


def door_spec(spec: NodeSpec) -> NodeSpec:
    """Names the door's folder or container, which all heads on a host must agree on."""
    return attrs.evolve(spec, name=f"{spec.name} door", side="a")


def proxy_address(head: Node, port: int | None = None) -> Target:
    """Where the door finds a head's Serve; by default, at the port that its record holds."""
    state = head.state
    if port is None:
        assert state.record is not None
        port = state.record.ports["serve"]
    return (state.container and state.container.address) or "127.0.0.1", port
