"""The provider for a pool of hosts that several clusters share."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import random
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from raycluster_sdk.concurrency import answering, cancel, for_each, gather, now
from raycluster_sdk.config.hosts import Login, login_to
from raycluster_sdk.config.model import AuthConfig, ClusterConfig
from raycluster_sdk.errors import CommandError, ConfigError, ConflictError, UnreachableError
from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.providers.pool.claims import Claim, HostState, PoolHost, RealHost, host_name
from raycluster_sdk.providers.pool.survey import LOCK_NAME, Survey, listed_hosts
from raycluster_sdk.providers.sourced import ByCluster, SourceProvider
from raycluster_sdk.runners.platform import caller_name

# So many hosts keep the lock, and so many claims say where the cluster's nodes are.
_COPIES = 3
_RACES = 10
# How long a host that did not answer is not asked again, unless it is needed.
_SILENT_S = 30


class PoolProvider(SourceProvider):
    """The provider for `provider.type: pool`: hosts that clusters claim and give back.

    `Cluster` makes this provider by itself, so construct one only to share connections.
    """

    def __init__(self) -> None:
        self._compose(
            lambda through: Pool(lambda login, auth: RealHost(through.runner(login, auth), login))
        )


class Pool:
    """The `HostSource` of a pool. The claims on the hosts are all that there is of it."""

    def __init__(self, reach: Callable[[Login, AuthConfig], PoolHost]) -> None:
        self._reach = reach
        self._surveys: ByCluster[Survey] = ByCluster(self._look)
        # By host: when it last failed to answer, and why.
        self._silent: dict[Login, tuple[float, str]] = {}
        # By cluster: where its nodes were last seen, and the hosts that it has given back.
        self._remembered: dict[str, Mapping[str, Login]] = {}
        self._left: dict[str, set[str]] = collections.defaultdict(set)
        self._turns: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def machines(self, config: ClusterConfig) -> Mapping[str, Machine]:
        return (await self._surveys.of(config).get()).machines()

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
        config = specs[0].config
        for _ in range(_RACES):
            survey = await self._survey_for(specs, max_age=0)
            placed = survey.assign(specs, force=force, avoid=self._left[config.cluster_name])
            if len(placed) < len(specs):
                raise ConflictError(survey.shortage(specs, placed), nodes=[x.name for x in specs])
            if await self._claim_all(config, placed):
                await self._note_places(config)
                return
            await asyncio.sleep(random.SystemRandom().uniform(0.1, 1))
        raise ConflictError("other clusters claimed the free hosts first, time after time")

    async def release(self, spec: NodeSpec) -> None:
        config, surveys = spec.config, self._surveys.of(spec.config)
        survey = await surveys.get()
        if (host := survey.ours.get(spec.name)) and host.claim:
            there = self._reach(host.login, config.auth)
            if host.claim.node != spec.name:
                await there.stop_ray(attrs.evolve(spec, name=host.claim.node))
            await there.swap_claim(host.token)
            self._left[config.cluster_name].add(host.name)
        elif login := survey.places.get(spec.name):
            raise UnreachableError(spec.name, survey.unreachable[host_name(login)])
        await self._note_places(config)

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        """On the first few hosts that answer, so that callers meet though one is down."""
        config = spec.config
        seen = (await self._surveys.of(config).get()).seen
        hosts = {host.machine: host for _, host in sorted(seen.items())}
        lock, tasks = attrs.evolve(spec, name=LOCK_NAME), list[asyncio.Task[None]]()
        try:
            for host in list(hosts.values())[:_COPIES]:
                there = self._reach(host.login, config.auth)
                held = asyncio.get_running_loop().create_future()
                taken = functools.partial(held.set_result, None)
                tasks.append(asyncio.create_task(there.hold(lock, holder, taken)))
                await asyncio.wait((held, tasks[-1]), return_when=asyncio.FIRST_COMPLETED)
                if not held.done():
                    return tasks[-1].result()
            acquired()
            await asyncio.wait(tasks)
        finally:
            await cancel(*tasks)

    async def _claim_all(self, config: ClusterConfig, placed: Mapping[str, HostState]) -> bool:
        """In one order for everyone, so that the rival who gets the first host goes on."""
        token, since, complete = secrets.token_hex(8), int(time.time()), False
        tried: list[Login] = []
        try:
            for node, host in sorted(placed.items(), key=lambda pair: pair[1].place):
                claim = Claim(cluster=config.cluster_name, node=node, by=caller_name(), since=since)
                tried.append(host.login)
                there = self._reach(host.login, config.auth)
                try:
                    if not await there.swap_claim(host.token, token, claim):
                        return False
                except UnreachableError:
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

    async def _note_places(self, config: ClusterConfig) -> None:
        surveys = self._surveys.of(config)
        await surveys.get()
        async with self._turns[config.cluster_name]:
            survey = await surveys.get(max_age=_SILENT_S)
            places = {node: _shareable(login) for node, login in survey.places.items()}
            if not survey.ours or places == survey.newest.places:
                return
            keepers = sorted(survey.ours, key=lambda node: (node != HEAD, node))[:_COPIES]
            for host in map(survey.ours.__getitem__, keepers):
                assert host.claim is not None
                generation = survey.newest.generation + 1
                claim = attrs.evolve(host.claim, places=places, generation=generation)
                with contextlib.suppress(UnreachableError):
                    there = self._reach(host.login, config.auth)
                    await there.swap_claim(host.token, host.token, claim)
            surveys.expire()

    async def _survey_for(self, specs: Sequence[NodeSpec], max_age: float) -> Survey:
        """Hosts that were silent are asked again if the others do not suffice."""
        surveys = self._surveys.of(specs[0].config)
        survey = await surveys.get(max_age)
        if survey.unreachable and len(survey.assign(specs, force=False)) < len(specs):
            self._silent.clear()
            return await surveys.get()
        return survey

    async def _look(self, config: ClusterConfig) -> Survey:
        if not config.provider.hosts:
            raise ConfigError("PoolProvider needs provider.hosts")
        logins = {host_name(login): login for login in listed_hosts(config)}
        remembered = self._remembered.get(config.cluster_name, {})
        found: dict[str, HostState] = {}
        silent: dict[str, str] = {}

        async def visit(name: str) -> None:
            login = logins[name]
            since, reason = self._silent.get(login, (None, ""))
            if since is None or now() - since > _SILENT_S or login in needed:
                try:
                    async with answering(name, "reading its claim"):
                        found[name] = await self._reach(login, config.auth).read_claim()
                except (UnreachableError, CommandError) as error:
                    reason = str(error)
                    self._silent[login] = now(), reason
                else:
                    self._silent.pop(login, None)
                    return
            silent[name] = reason

        def taken_together() -> Survey:
            first: dict[object, HostState] = {}
            for name in filter(found.__contains__, logins):
                first.setdefault(found[name].place, found[name])
            return Survey(config, {x.name: x for x in first.values()}, dict(silent), remembered)

        # With every host silent, there would be nothing to go by.
        everyone = all(login in self._silent for login in logins.values())
        needed = set((logins if everyone else remembered).values())
        await for_each(list(logins), visit)
        dropped = {host_name(x): x for x in taken_together().newest.places.values()}
        dropped = {name: x for name, x in dropped.items() if name not in logins}
        logins |= {name: _with_our_key(config, login) for name, login in dropped.items()}
        await for_each(dropped, visit)
        if not found:
            reasons = "; ".join(list(silent.values())[:5])
            raise UnreachableError(HEAD, f"no host of the pool answers: {reasons}")
        survey = taken_together()
        self._remembered[config.cluster_name] = survey.places
        return survey


def _shareable(login: Login) -> Login:
    """The way in differs from one caller to the next."""
    return attrs.evolve(login, key=None, jump_host=None)


def _with_our_key(config: ClusterConfig, login: Login) -> Login:
    ours = login_to(config, login.name)
    return attrs.evolve(login, key=ours.key, jump_host=ours.jump_host)
