"""The front door on a host of the fake."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

import attrs

from raycluster_sdk.concurrency import now
from raycluster_sdk.errors import CommandError, NotRunningError
from raycluster_sdk.fake.world import FakeHost, World
from raycluster_sdk.model.door import Answer, Backend, DoorState, FrontDoor
from raycluster_sdk.model.facts import Target
from raycluster_sdk.model.service import Launcher


@attrs.frozen
class FakeDoor:
    """Its methods are those of `Door`. `begin` lets a call of some name through to the host."""

    _begin: Callable[[str], Awaitable[FakeHost]]
    _world: World
    _cluster: str

    async def state(self) -> DoorState | None:
        host = await self._begin("observe")
        if (door := host.doors.get(self._cluster)) is None:
            return None
        busy = [
            side for cluster, side, end in host.requests if cluster == self._cluster and end > now()
        ]
        backends = (attrs.evolve(x, open=busy.count(x.side)) for x in door.backends)
        return attrs.evolve(door, backends=tuple(backends))

    async def check(self) -> None:
        await self._begin("check_door")

    async def open(
        self, wanted: FrontDoor, launcher: Launcher, backends: Sequence[Backend]
    ) -> None:
        host = await self._begin("door")
        door = host.doors.get(self._cluster)
        is_ours = door is not None and door.running and door.address[1] == wanted.port
        if wanted.port in host.busy_ports() and not is_ours:
            said = f"cannot bind socket (Address already in use) for [{wanted.host}:{wanted.port}]"
            raise CommandError(host.name, "starting the door", "haproxy", 1, said)
        host.doors[self._cluster] = DoorState(
            address=(wanted.host, wanted.port),
            running=True,
            launcher=launcher,
            backends=tuple(backends),
        )

    async def set_backends(self, backends: Sequence[Backend]) -> None:
        host = await self._begin("door")
        host.doors[self._cluster] = attrs.evolve(self._on(host), backends=tuple(backends))

    async def ask(self, address: Target, path: str, seconds: float) -> Answer:
        status = status_at(self._world, await self._begin("ask"), address, path)
        return Answer(status, {404: "Ping /-/routes", None: "Connection refused"}.get(status, ""))

    async def forward(self) -> Target:
        door = self._on(await self._begin("observe"))
        if not door.running:
            raise NotRunningError("the front door is not running; call up()")
        return "fake.invalid", door.address[1]

    async def remove(self) -> None:
        (await self._begin("door")).doors.pop(self._cluster, None)

    def _on(self, host: FakeHost) -> DoorState:
        if self._cluster not in host.doors:
            raise NotRunningError("the front door is not running; call up()")
        return host.doors[self._cluster]


def status_at(world: World, host: FakeHost, address: Target, path: str) -> int | None:
    """What a request from `host` gets from the Serve proxy at `address`; None if there is none."""
    for node in world.by_address.get(address[0], host).nodes.values():
        is_there = address[0] in ("127.0.0.1", node.address)
        if is_there and node.head and node.ray and node.ray.serve.port == address[1]:
            node.ray.settle()
            return node.ray.serve.status_for(path)
    return None
