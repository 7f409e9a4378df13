"""Reading a pool's hosts: those in the caller's list, and any that they lead to."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping

import attrs

from raycluster_sdk.concurrency import answering, for_each, now
from raycluster_sdk.config.hosts import Login, login_to
from raycluster_sdk.config.model import AuthConfig, ClusterConfig
from raycluster_sdk.errors import CommandError, ConfigError, UnreachableError
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.providers.pool.claims import HostState, PoolHost, host_name
from raycluster_sdk.providers.pool.lock import PoolLock
from raycluster_sdk.providers.pool.placement import Placement
from raycluster_sdk.providers.pool.survey import Survey, listed_hosts

Reach = Callable[[Login, AuthConfig], PoolHost]
# How long a host that did not answer is not asked again, unless it is needed.
SILENT_S = 30


class Lookout:
    """What one caller has learnt of the hosts."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        # By host: when it last failed to answer, and why.
        self._silent: dict[Login, tuple[float, str]] = {}
        # By cluster: where its nodes were last seen.
        self.remembered: dict[str, Mapping[str, Login]] = collections.defaultdict(dict)

    def ask_all_again(self) -> None:
        self._silent.clear()

    async def look(self, config: ClusterConfig, lock: PoolLock | None) -> Survey:
        """While the cluster's `lock` is held, a host is seen only once the lock is on it too."""
        if not config.provider.hosts:
            raise ConfigError("PoolProvider needs provider.hosts")
        logins = {host_name(login): login for login in listed_hosts(config)}
        listed, began = frozenset(logins), now()
        # A host that is given back during a change must still hear how that ends.
        logins |= (
            {name: x for name, x in lock.reached.items() if name not in listed} if lock else {}
        )
        remembered = self.remembered[config.cluster_name]
        found: dict[str, HostState] = {}
        silent: dict[str, str] = {}

        def is_due(name: str, *, needed: bool) -> bool:
            since, silent[name] = self._silent.get(logins[name], (None, ""))
            return since is None or began - since > (0 if needed else SILENT_S)

        async def visit(name: str) -> None:
            try:
                found[name] = await self._read(config, logins[name], lock)
                self._silent.pop(logins[name], None)
            except (UnreachableError, CommandError) as error:
                silent[name] = error.reason if isinstance(error, UnreachableError) else str(error)
                self._silent[logins[name]] = now(), silent[name]

        wave = [name for name in logins if is_due(name, needed=False)]
        while True:
            await for_each(wave, visit)
            first: dict[object, HostState] = {}
            for name in filter(found.__contains__, logins):
                first.setdefault(found[name].place, found[name])
            placement = Placement(
                cluster=config.cluster_name,
                listed=listed,
                seen={host.name: host for host in first.values()},
                silent={name: silent[name] for name in logins if name not in found},
                remembered=remembered,
            )
            leads = placement.leads
            logins |= {name: _with_our_key(config, leads[name]) for name in leads.keys() - logins}
            # A change would otherwise wait for a dead worker at each of its looks.
            needed = logins if placement.doubt or not found else () if lock else leads
            unseen = (name for name in sorted(logins) if name not in found)
            wave = [name for name in unseen if is_due(name, needed=name in needed)]
            if not wave and logins.keys() == found.keys() | placement.silent.keys():
                break
        if not found:
            reasons = "; ".join(f"{name}: {why}" for name, why in list(silent.items())[:5])
            raise UnreachableError(HEAD, f"no host of the pool answers: {reasons}")
        self.remembered[config.cluster_name] = placement.places
        if lock and (head := placement.ours.get(HEAD)):
            lock.anchor = head.machine
        return Survey(config, placement)

    async def _read(self, config: ClusterConfig, login: Login, lock: PoolLock | None) -> HostState:
        there = self._reach(login, config.auth)
        async with answering(host_name(login), "reading its claim"):
            host = await there.read_claim()
            if lock is None or lock.covers(host):
                return host
            if error := (await lock.take([host])).get(host.machine):
                raise UnreachableError(host.name, str(error))
            return await there.read_claim()


def _with_our_key(config: ClusterConfig, login: Login) -> Login:
    ours = login_to(config, login.name)
    return attrs.evolve(login, key=ours.key, jump_host=ours.jump_host)
