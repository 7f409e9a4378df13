"""Shifting Serve's replicas, and the front door's requests, from one side to the other."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs

from raycluster_sdk.concurrency import Ticks, now
from raycluster_sdk.errors import DeadlineError, ServeError, UnreachableError
from raycluster_sdk.handover.capacity import (
    deployments_of,
    highest_capacity,
    next_batch,
    replicas_at,
    without_gpus,
)
from raycluster_sdk.model.door import FULL_WEIGHT, Backend, Door, proxy_address
from raycluster_sdk.model.facts import Target
from raycluster_sdk.model.handover import HandoverPhase
from raycluster_sdk.model.ray_api import RayApi, Resources
from raycluster_sdk.model.serve import Application, serve_document
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.serve import code_of
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.execute.serve import await_applications, deploy
from raycluster_sdk.updater.observe.ray import api_of

# Serve's targets follow a new capacity with some delay, and those of an autoscaler never do.
_LAG_S = 3
_ANSWER_S = 30

Applications = Sequence[Application]


def rooms_of(side: Snapshot) -> dict[str, Resources]:
    """The resources of each node that the side's Ray lists."""
    alive, raylets = side.alive or {}, ((x, state.raylet) for x, state in side.states.items())
    return {
        x: alive[each.node_id].resources for x, each in raylets if each and each.node_id in alive
    }


@attrs.define
class Traffic:
    """`live` gains the requests that `old` gives up. Both have the nodes that their Rays list."""

    provider: Provider
    live: Snapshot
    old: Snapshot
    tell: Callable[[str], None]

    @property
    def _door(self) -> Door:
        return self.provider.driver(self.live.node(self.live.layout.head)).door()

    @property
    def _returns(self) -> bool:
        return (
            self.live.handover is not None and self.live.handover.phase is HandoverPhase.RETURNING
        )

    @property
    def is_routed(self) -> bool:
        """Whether a door leads to the old side, and is to lead to the live one."""
        door, settings = self.live.door, self.live.specs[self.live.layout.head].settings
        return bool(door and door.backends and settings.front_door)

    async def deploy(self) -> None:
        """Give the live side its applications, and no more replicas than it has."""
        if not self.is_routed or self._returns:
            return
        live, api = self.live, await self._api()
        state, settings = await api.serve(), live.specs[live.layout.head].settings
        document = serve_document(settings, code_of(live.layout.files), await self._address())
        document["target_capacity"] = state.capacity if state.applications else 0
        await deploy(api, document, live.layout.config.update, self.tell)

    async def follow(self) -> None:
        """Run as many replicas on the live side as have room, and send them their requests."""
        if not self.is_routed:
            return
        live, api = self.live, await self._api()
        state, rooms, head = await api.serve(), rooms_of(live), live.layout.head
        if not self._returns:
            rooms[head] = without_gpus(rooms.get(head, {}))
        ours = [each for each in state.applications if each.code]
        ceiling = live.specs[head].settings.serve_options.get("target_capacity", 100)
        percent = highest_capacity(deployments_of(ours), rooms.values(), ceiling)
        if percent > (100 if state.capacity is None else state.capacity):
            self.tell(f"the {self._called(live)} side grows to {_replicas(ours, percent)}")
            await _set_capacity(api, percent)
        seconds = live.layout.config.update.health_timeout_s
        if percent:
            ours = [*await await_applications(api, [x.name for x in ours], seconds, self.tell)]
        if _serves(ours):
            await self._prove(ours)
            await self._weigh(ours, await self._old_applications(), 100)

    async def open_requests(self) -> int:
        """Those that the old side still answers, once it gets no new ones."""
        old = await self._backend(self.old)
        is_stuck = self._returns and not _serves(await self._old_applications())
        return old.open if old and not old.weight and not is_stuck else 0

    async def next_batch(self, workers: Sequence[str]) -> list[str]:
        """The workers to move now; none if the old side would stop serving before the live one."""
        old = await self._old_applications()
        if not self.is_routed:
            return list(workers)
        size, ours = self.live.layout.config.update.batch_size, await self._backend(self.live)
        if not _serves(old):
            return list(workers)
        if ours and ours.weight:
            return list(workers[:size])
        return next_batch(workers, rooms_of(self.old), deployments_of(old), size)

    async def turn_away(self, batch: Collection[str]) -> None:
        """Send the old side no more requests than it can answer without these workers."""
        if self.is_routed and _serves(old := await self._old_applications()):
            ours = await (await self._api()).applications()
            await self._weigh(ours, old, self._capacity_without(batch, old))

    async def close(self) -> None:
        """Send the old side no more requests."""
        if self.is_routed:
            await self._set_weights(FULL_WEIGHT)

    async def make_room(self, batch: Sequence[str], movable: Collection[str]) -> list[str]:
        """Stop the replicas that the old side has no room for without as many workers as these.

        Serve chooses which, so the workers that are returned may be others of the same kind.
        """
        old, api = await self._old_applications(), await api_of(self.provider, self.old.gcs_node)
        if api is None or not old:
            return list(batch)
        before, backend = (await api.serve()).capacity, await self._backend(self.old)
        percent = min(self._capacity_without(batch, old), 100 if before is None else before)
        is_asked = not self.is_routed or bool(backend and backend.weight)
        while True:
            await self._shrink(api, old, percent)
            hosting = [each.node for each in await api.work() if each.application]
            chosen = _emptiest(batch, self.old, movable, hosting)
            raylets = (self.old.states[name].raylet for name in chosen)
            if not any(each and each.node_id in hosting for each in raylets):
                return chosen
            # A drain would wait for those that are left, and an older Serve never moves them.
            lower = _next_lower(old, percent)
            if not percent or (is_asked and (not lower or _moves_replicas(self.old))):
                return chosen
            percent = lower

    async def _shrink(self, api: RayApi, old: Applications, percent: float) -> None:
        before = (await api.serve()).capacity
        if percent < (100 if before is None else before):
            self.tell(f"the {self._called(self.old)} side shrinks to {_replicas(old, percent)}")
            await _set_capacity(api, percent)
        limits = self.live.layout.config.update
        give_up = now() + limits.drain_timeout_s + limits.health_timeout_s
        async for _ in Ticks(0.2, 1):
            left = deployments_of(await self._old_applications())
            if now() > give_up or not any(x.stopping or x.running > x.wanted for x in left):
                break

    def _capacity_without(self, batch: Collection[str], old: Applications) -> float:
        rooms = rooms_of(self.old)
        if self._returns and self.old.layout.head in rooms:
            rooms[self.old.layout.head] = without_gpus(rooms[self.old.layout.head])
        left = (room for name, room in rooms.items() if name not in batch)
        return highest_capacity(deployments_of(old), left)

    async def _prove(self, applications: Applications) -> None:
        """Ask for each route. An application that fails on the old side too may need a POST."""
        address, old = await self._address(), await self._backend(self.old)
        give_up = now() + self.live.layout.config.update.health_timeout_s
        for each in (x for x in applications if x.route):
            async for _ in Ticks(0.2, 2):
                answer = await self._door.ask(address, each.route or "/", _ANSWER_S)
                if answer.from_replica:
                    break
                if now() > give_up:
                    said = answer.status or answer.text
                    raise DeadlineError(f"the application {each.name} answers no request: {said}")
            if (answer.status or 0) >= 500 and old and old.weight and not self._returns:
                before = await self._door.ask(old.address, each.route or "/", _ANSWER_S)
                if before.from_replica and (before.status or 0) < 500:
                    raise ServeError(
                        f"the application {each.name} answers GET {each.route} with"
                        f" {answer.status}, where the old version answers {before.status}"
                    )

    async def _weigh(self, ours: Applications, old: Applications, old_percent: float) -> None:
        """Share the requests by what each side has of the replicas, in its weakest deployment."""
        full: dict[tuple[str, str], int] = {}
        for application in (*ours, *old):
            for each in application.deployments:
                key = application.name, each.name
                full[key] = max(full.get(key, 0), each.full)

        def strength(applications: Applications, percent: float) -> float:
            shares = (
                min(each.running, replicas_at(each, percent)) / full[application.name, each.name]
                for application in applications
                for each in application.deployments
                if each.full
            )
            return min(shares, default=float(bool(applications and percent)))

        gained, left = strength(ours, 100), strength(old, old_percent)
        if gained >= 1 or not left:
            # With no replica on either side, requests wait in the live side's proxy.
            await self._set_weights(FULL_WEIGHT)
        elif gained:
            await self._set_weights(min(99, max(1, round(FULL_WEIGHT * gained / (gained + left)))))

    async def _set_weights(self, weight: int) -> None:
        ours, old = await self._backend(self.live), await self._backend(self.old)
        weight = max(weight, ours.weight if ours else 0) if old else FULL_WEIGHT
        address = await self._address()
        if ours and (ours.weight, ours.address) == (weight, address):
            return
        backends = [Backend(self.live.layout.side, address, weight)]
        backends += [attrs.evolve(old, weight=FULL_WEIGHT - weight)] if old else []
        await self._door.set_backends(backends)
        self.tell(f"the {self._called(self.live)} side gets {weight}% of the requests")

    async def _backend(self, side: Snapshot) -> Backend | None:
        door = await self._door.state() if self.live.door else None
        return next(
            (x for x in (door.backends if door else ()) if x.side == side.layout.side), None
        )

    async def _address(self) -> Target:
        port = (await (await self._api()).serve()).port
        return proxy_address(self.live.node(self.live.layout.head), port)

    async def _api(self) -> RayApi:
        if (api := await api_of(self.provider, self.live.gcs_node)) is None:
            raise ServeError("serve needs Ray's dashboard, and the head runs without it")
        return api

    async def _old_applications(self) -> Applications:
        api = await api_of(self.provider, self.old.gcs_node)
        return [each for each in await api.applications() if each.code] if api else []

    def _called(self, side: Snapshot) -> str:
        return "new" if (side is self.live) != self._returns else "old"


def _replicas(applications: Applications, percent: float) -> str:
    count = sum(replicas_at(each, percent) for each in deployments_of(applications))
    return f"{count} replica{'s' * (count != 1)}"


def _next_lower(applications: Applications, percent: float) -> float:
    """The highest capacity that has fewer replicas."""

    def count(capacity: float) -> int:
        return sum(replicas_at(each, capacity) for each in deployments_of(applications))

    return next((x for x in range(int(percent), 0, -1) if count(x) < count(percent)), 0)


def _moves_replicas(side: Snapshot) -> bool:
    """Whether its Serve is known to move replicas off a node that is drained."""
    record = side.states[side.layout.head].record
    version = record.versions.ray if record and record.versions else ""
    return [int(x) for x in re.findall(r"\d+", version)[:2]] >= [2, 61]


def _serves(applications: Applications) -> bool:
    deployments = deployments_of(applications)
    return bool(deployments) and all(each.running or not each.full for each in deployments)


async def _set_capacity(api: RayApi, percent: float) -> None:
    await api.set_capacity(percent)
    began = now()
    async for _ in Ticks(0.1, 0.5):
        with contextlib.suppress(UnreachableError):
            found = deployments_of(each for each in await api.applications() if each.code)
            if all(each.wanted == replicas_at(each, percent) for each in found):
                return
        if now() - began > _LAG_S:
            return


def _emptiest(
    batch: Sequence[str], old: Snapshot, workers: Collection[str], hosting: Sequence[str | None]
) -> list[str]:
    """For each of the batch, the worker of its kind that has the fewest replicas."""
    kinds: Mapping[str, Resources] = {
        name: {
            key: amount
            for key, amount in room.items()
            if key not in ("memory", "object_store_memory") and not key.startswith("node:")
        }
        for name, room in rooms_of(old).items()
    }

    def replicas(name: str) -> int:
        raylet = old.states[name].raylet
        return hosting.count(raylet.node_id) if raylet else 0

    chosen: list[str] = []
    for name in batch:
        alike = [x for x in sorted(workers) if kinds.get(x) == kinds.get(name) and x not in chosen]
        chosen.append(min(alike, key=lambda x: (replicas(x), x != name)))
    return chosen
