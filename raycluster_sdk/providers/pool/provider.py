"""The provider for a pool of hosts that several clusters share."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import random
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from raycluster_sdk.concurrency import for_each, gather
from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    ClusterBusyError,
    CommandError,
    ConflictError,
    UnreachableError,
    some,
)
from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.providers.pool.claims import HostState, Note, RealHost, host_name
from raycluster_sdk.providers.pool.lock import PoolLock
from raycluster_sdk.providers.pool.looking import SILENT_S, Lookout, Reach
from raycluster_sdk.providers.pool.placement import Placement, role_of
from raycluster_sdk.providers.pool.survey import Survey
from raycluster_sdk.providers.sourced import ByCluster, SourceProvider
from raycluster_sdk.runners.platform import caller_name

_RACES = 10


class PoolProvider(SourceProvider):
    """The provider for `provider.type: pool`: hosts that clusters claim and give back.

    `Cluster` makes this provider by itself, so construct one only to share connections.
    """

    def __init__(self) -> None:
        self._compose(
            lambda through: Pool(lambda login, auth: RealHost(through.runner(login, auth), login))
        )


@attrs.define
class _Dealings:
    """One caller's dealings with one cluster."""

    lock: PoolLock | None = None
    # Held while notes and claims are brought up to date.
    turn: asyncio.Lock = attrs.field(factory=asyncio.Lock)
    # The hosts that it has given back, and those of them that the others may still name.
    left: set[str] = attrs.field(factory=set)
    leaving: set[str] = attrs.field(factory=set)


class Pool:
    """The `HostSource` of a pool. The claims and notes on the hosts are all that there is of it."""

    def __init__(self, reach: Reach) -> None:
        self._reach, self._lookout = reach, Lookout(reach)
        self._dealings: dict[str, _Dealings] = collections.defaultdict(_Dealings)
        self._surveys: ByCluster[Survey] = ByCluster(
            lambda config: self._lookout.look(config, self._dealings[config.cluster_name].lock)
        )

    async def machines(self, config: ClusterConfig) -> Mapping[str, Machine]:
        found = (await self._surveys.of(config).get()).machines()
        set_down = functools.partial(self._set_down, config)
        return {node: attrs.evolve(machine, set_down=set_down) for node, machine in found.items()}

    async def forecast(self, specs: Sequence[NodeSpec]) -> Forecast:
        survey = await self._survey_for(specs, max_age=5)
        placed = survey.assign(specs, force=False)
        short = [spec.name for spec in specs if spec.name not in placed]
        if not short:
            return Forecast(notes=survey.notes())
        shortages = dict.fromkeys(short, f"no host is left for it either; see {short[0]}")
        shortages[short[0]] = survey.shortage(specs, placed)
        return Forecast(
            shortages=shortages,
            forceable=len(survey.assign(specs, force=True)) == len(specs),
            hopeless=bool(survey.too_small(specs)),
        )

    async def acquire(self, specs: Sequence[NodeSpec], *, force: bool) -> None:
        """All or none, so that nobody waits while holding a part of what another needs."""
        config, names = specs[0].config, [spec.name for spec in specs]
        left, unwritable = self._dealings[config.cluster_name].left, dict[str, str]()
        for _ in range(_RACES):
            survey = (await self._survey_for(specs, max_age=0)).without(unwritable)
            if why := survey.why_not_to_claim():
                raise UnreachableError(HEAD, why)
            placed = survey.assign(specs, force=force, avoid=left)
            if len(placed) < len(specs):
                raise ConflictError(survey.shortage(specs, placed), nodes=names)
            if HEAD in placed:
                await self._announce_head(survey, placed[HEAD])
            is_claimed = await self._claim_all(survey, placed, unwritable)
            await self._write_places(config)
            if is_claimed:
                return
            await asyncio.sleep(random.SystemRandom().uniform(0.1, 1))
        raise ConflictError("other clusters claimed the free hosts first, time after time")

    async def release(self, spec: NodeSpec) -> None:
        """A host that is silent is given up, and is cleaned if it ever answers again."""
        config, dealings = spec.config, self._dealings[spec.cluster]
        survey, role = await self._surveys.of(config).get(), role_of(spec.name)
        placement = survey.placement
        login, forgetting = placement.places.get(spec.name), None
        cleaned = survey.left.get(spec.name) or placement.ours.get(spec.name)
        if cleaned and any((x.cluster, x.node) == (spec.cluster, role) for x in cleaned.left):
            await self._reach(cleaned.login, config.auth).drop_left(spec.cluster, role)
        if login is None:
            is_doubted = spec.name == HEAD and placement.doubt
            await self._write_places(config, frozenset(placement.unheard) if is_doubted else None)
            return
        name = host_name(login)
        if host := placement.ours.get(spec.name):
            await self._reach(host.login, config.auth).swap_claim(host.token)
            dealings.left.add(name)
        elif name in placement.silent and dealings.lock and name in dealings.lock.reached:
            # It has gone in the middle of a change, so nobody has asked to give it up.
            raise UnreachableError(spec.name, placement.silent[name])
        elif name in placement.silent and role_of(spec.name) == HEAD:
            forgetting = frozenset([name])
        dealings.leaving.add(name)
        try:
            await self._write_places(config, forgetting, leaving=name)
        finally:
            dealings.leaving.discard(name)

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        config, dealings = spec.config, self._dealings[spec.cluster]
        surveys = self._surveys.of(config)
        lock = PoolLock(lambda login: self._reach(login, config.auth), spec, holder)
        self._lookout.ask_all_again()
        hosts = sorted((await surveys.get()).seen.values(), key=lambda host: host.place)
        try:
            # One goes ahead, so that of two callers who come at once, one gets them all.
            for wave in (hosts[:1], hosts[1:]):
                for error in (await lock.take(wave)).values():
                    if isinstance(error, ClusterBusyError):
                        raise error
            if not lock.is_held:
                raise UnreachableError(HEAD, f"no host of the pool takes the lock: {lock.failure}")
            dealings.lock = lock
            surveys.expire()
            placement = (await surveys.get()).placement
            if HEAD in placement.ours or not (placement.places or placement.doubt):
                # Hosts that were away learn of the cluster, or that it is gone.
                await self._write(config, placement, placement.next_note())
            acquired()
            await lock.until_lost()
        finally:
            if dealings.lock is lock:
                dealings.lock = None
            await lock.release()

    async def _set_down(self, config: ClusterConfig, down: bool) -> None:
        async with self._dealings[config.cluster_name].turn:
            placement = (await self._surveys.of(config).get(max_age=SILENT_S)).placement
            await self._write(config, placement, placement.next_note(down=down))

    async def _announce_head(self, survey: Survey, host: HostState) -> None:
        """Most hosts hear of a head before it exists, so whoever sees most hosts learns of it."""
        config, placement = survey.config, survey.placement
        if lock := self._dealings[config.cluster_name].lock:
            lock.anchor = host.machine
        note = placement.next_note(down=False, head=host.login)
        untold = await self._tell(config, placement, note)
        if not placement.has_quorum(without=untold):
            reasons = some([f"{name}: {why}" for name, why in untold.items()])
            await self._write_places(config)
            raise UnreachableError(
                HEAD, f"more than half of the pool's hosts must take note of a new head: {reasons}"
            )

    async def _claim_all(
        self, survey: Survey, placed: Mapping[str, HostState], unwritable: dict[str, str]
    ) -> bool:
        """In one order for everyone, so that the rival who gets the first host goes on."""
        config, token, complete = survey.config, secrets.token_hex(8), False
        head = placed[HEAD].login if HEAD in placed else None
        tried: list[Login] = []
        try:
            for node, host in sorted(placed.items(), key=lambda pair: pair[1].place):
                claim = survey.placement.new_claim(node, host.login, caller_name(), head)
                tried.append(host.login)
                there = self._reach(host.login, config.auth)
                try:
                    if not await there.swap_claim(host.token, token, claim):
                        return False
                except UnreachableError:
                    return False
                except CommandError as error:
                    unwritable[host.name] = str(error)
                    return False
            complete = True
        finally:
            if not complete:
                await self._give_back(config, tried, token)
        return True

    async def _give_back(self, config: ClusterConfig, hosts: Iterable[Login], token: str) -> None:
        async def give_back(login: Login) -> None:
            # A claim that stays is listed as the cluster's, so `down` finds it.
            with contextlib.suppress(UnreachableError, CommandError):
                await self._reach(login, config.auth).swap_claim(token)

        await gather(*map(give_back, hosts))

    async def _write_places(
        self, config: ClusterConfig, forgetting: frozenset[str] | None = None, *, leaving: str = ""
    ) -> None:
        """Bring the notes and claims up to date. One write serves all hosts that are `leaving`."""
        dealings, surveys = self._dealings[config.cluster_name], self._surveys.of(config)
        await surveys.get()
        async with dealings.turn:
            if leaving and leaving not in dealings.leaving and not forgetting:
                return
            placement = attrs.evolve(
                (await surveys.get(max_age=SILENT_S)).placement,
                given_up=frozenset(dealings.leaving),
                forgetting=forgetting,
            )
            await self._write(config, placement, placement.next_note())
            self._lookout.remembered[config.cluster_name] = placement.places
            dealings.leaving -= placement.given_up - set(map(host_name, placement.places.values()))

    async def _write(self, config: ClusterConfig, placement: Placement, note: Note | None) -> None:
        """A host that misses this is told at the next change."""
        claims = placement.next_claims()

        async def rewrite(name: str) -> None:
            host = placement.seen[name]
            token = host.token or secrets.token_hex(8)
            with contextlib.suppress(UnreachableError, CommandError):
                there = self._reach(host.login, config.auth)
                await there.swap_claim(host.token, token, claims[name])
            self._surveys.of(config).expire()

        await self._tell(config, placement, note)
        await for_each([x for x in claims if claims[x] != placement.seen[x].claim], rewrite)

    async def _tell(
        self, config: ClusterConfig, placement: Placement, note: Note | None
    ) -> dict[str, str]:
        """Give the note to every host that answers. Return why some have not taken it."""
        cluster, untold = config.cluster_name, dict[str, str]()

        async def tell(host: HostState) -> None:
            try:
                await self._reach(host.login, config.auth).write_note(cluster, note)
            except (UnreachableError, CommandError) as error:
                untold[host.name] = str(error)
            self._surveys.of(config).expire()

        await for_each([x for x in placement.seen.values() if x.note_of(cluster) != note], tell)
        return untold

    async def _survey_for(self, specs: Sequence[NodeSpec], max_age: float) -> Survey:
        """Hosts that were silent are asked again if the others do not suffice."""
        surveys = self._surveys.of(specs[0].config)
        survey = await surveys.get(max_age)
        if survey.unreachable and len(survey.assign(specs, force=False)) < len(specs):
            self._lookout.ask_all_again()
            return await surveys.get()
        return survey
