"""A caller's process, with its own list of hosts and its own links to them."""

import asyncio
import contextlib
import contextvars
import math
import re

import attrs

from raycluster_sdk import (
    Cluster,
    ClusterBusyError,
    CommandError,
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.concurrency import now
from raycluster_sdk.fake.faults import Faults
from raycluster_sdk.fake.pool import FakePoolHost
from raycluster_sdk.fake.provider import FakeProvider
from raycluster_sdk.providers.pool.provider import Pool

LOCK_EXPIRY_S = 30
WATCH_INTERVAL_S = 30
# How far the wall clock of the running caller is off.
SKEW = contextvars.ContextVar("skew", default=0)
_READS = ("observe", "versions", "hold", "resolve")


@attrs.define(eq=False)
class Tenure:
    """One caller's time with the lock."""

    caller: "Caller"
    operation: str
    force: bool
    # The hosts of its list that it could use from start to end.
    steady: set
    began: float = attrs.field(factory=now)
    changed: set = attrs.field(factory=set)

    def __str__(self):
        return f"{self.caller.name}'s {self.operation}"


class Links(Faults):
    """Every call takes a seeded time, which is what orders the callers' steps."""

    def __init__(self, caller):
        super().__init__()
        self._caller, self._site = caller, caller.site
        self.is_dead = False
        # Set when the link to a host breaks, for each lock that is held over it.
        self.lifelines = {}

    async def travel(self, host):
        rng = self._site.rng
        await asyncio.sleep(rng.uniform(0.01, 0.2) if rng.random() < 0.98 else rng.uniform(1, 5))
        while now() < self._caller.paused_until:
            await asyncio.sleep(self._caller.paused_until - now() + rng.uniform(0.01, 0.2))
        self.require_host(host)

    async def begin(self, spec, host, step):
        await self.travel(host)
        if host is not None and step not in _READS:
            if host.name in self._site.full and step == "save":
                raise CommandError(spec.name, step, "(fake)", 1, "No space left on device")
            self._site.rules.before_change(self._caller, host, step, spec)

    async def hold(self, spec, host, holder, acquired):
        await self.travel(host)
        key, cut = (spec.cluster, spec.name), asyncio.Event()
        if key in host.locks:
            raise ClusterBusyError(spec.cluster, host.locks[key])
        mine = host.locks[key] = f"{self._caller.name} {self._site.rng.random()}"
        self.lifelines[cut] = host

        def let_go():
            if host.locks.get(key) == mine:
                del host.locks[key]

        try:
            acquired()
            await cut.wait()
            await asyncio.sleep(self._caller.paused_until - now())
            raise UnreachableError(spec.name, "the link was cut")
        finally:
            del self.lifelines[cut]
            # A host that hears nothing keeps the lock until it expires.
            silent = host.name in self._caller.hidden
            asyncio.get_running_loop().call_later(LOCK_EXPIRY_S * silent, let_go)

    def require_link(self, spec, host):
        self.require_host(host)

    def require_host(self, host):
        if self.is_dead or (host is not None and not self._caller.reaches(host.name)):
            raise UnreachableError(host.name if host else "head", "no route to host")


class _PoolHost:
    """Passes on the pool's calls to a host. Now and then, the reply to a write is lost."""

    def __init__(self, caller, links, login):
        self._caller, self._links = caller, links
        self._host = caller.site.world.host_at(login)
        self._real = FakePoolHost(self._host, login, links)

    def __getattr__(self, name):
        call, site, host = getattr(self._real, name), self._caller.site, self._host

        async def passed_on(*arguments):
            await self._links.travel(host)
            writes = not name.startswith("read")
            if host.name in site.full and len(arguments) > 1 and arguments[-1]:
                raise CommandError(host.name, name, "(fake)", 1, "No space left on device")
            before = host.claim
            result = await call(*arguments)
            if name == "write_note":
                site.rules.after_noting(self._caller)
            site.rules.after_claiming(self._caller, host, before)
            if writes and site.is_stormy and site.rng.random() < 0.01:
                self._caller.lose_sight(host.name)
                raise UnreachableError(host.name, "the reply was lost")
            return result

        return call if name == "hold" else passed_on


class _Provider(FakeProvider):
    def __init__(self, caller):
        super().__init__()
        self._caller, self._holds = caller, 0
        self._world, self._faults = caller.site.world, Links(caller)

    def _new_pool(self):
        return Pool(lambda login, _: _PoolHost(self._caller, self._faults, login))

    async def hold(self, spec, holder, acquired):
        caller = self._caller
        if not self._holds:
            operation = re.search(r", (\S+) since", holder)[1]
            steady = {x for x in caller.hosts if caller.reaches(x) and x not in caller.site.full}
            caller.tenure = Tenure(caller, operation, caller.force, steady)
        self._holds += 1
        try:
            await super().hold(spec, holder, acquired)
        finally:
            self._holds -= 1


class Caller:
    """Does one thing at a time, and remembers the cluster until it is killed."""

    def __init__(self, site, name, hosts, config):
        self.site, self.name, self.hosts, self.config = site, name, hosts, config
        self.hidden, self.paused_until = set(), -math.inf
        self.skew = site.rng.choice([0, 0, site.rng.uniform(-600, 600)])
        self.tenure, self.force, self.task, self.is_watching = None, False, None, False
        self._begin_process()

    @property
    def is_busy(self):
        return self.task is not None and not self.task.done()

    def reaches(self, host):
        return host not in self.hidden and host not in self.site.off

    def start(self, call, *arguments, **keys):
        """Begin a call of `Cluster`. Its task gives the library's error, or else None."""

        async def run(cluster):
            SKEW.set(self.skew)
            try:
                if call == "watch":
                    async with cluster.watch(interval=WATCH_INTERVAL_S):
                        await asyncio.Event().wait()
                await getattr(cluster, call)(*arguments, **keys)
            except RayClusterError as error:
                self.site.log(f"{self.name}: {call} raised {type(error).__name__}: {error}")
                return error
            self.site.log(f"{self.name}: {call} is done")
            return None

        self.site.log(f"{self.name}: {call} {arguments or ''} {keys or ''}")
        self.force, self.is_watching = keys.get("force", False), call == "watch"
        self.task = asyncio.create_task(run(self.cluster))
        self.site.tasks.append(self.task)
        return self.task

    async def kill(self):
        """It cleans nothing up, and the next call comes from a new process."""
        self.provider._faults.is_dead = True
        if self.is_busy:
            self.task.cancel()
            await asyncio.wait([self.task])
        await self.cluster.close()
        self.paused_until = -math.inf
        self._begin_process()

    def pause(self, seconds):
        self.paused_until = now() + seconds
        links = self.provider._faults

        def expire():
            for cut, host in list(links.lifelines.items()):
                cut.set()
                for key in [key for key, holder in host.locks.items() if self._is_mine(holder)]:
                    del host.locks[key]

        if seconds > LOCK_EXPIRY_S:
            asyncio.get_running_loop().call_later(LOCK_EXPIRY_S, expire)

    def lose_sight(self, host):
        if self.tenure:
            self.tenure.steady.discard(host)

    def drop_link(self, host):
        self.lose_sight(host)
        for cut, there in self.provider._faults.lifelines.items():
            if there.name == host:
                cut.set()

    def _is_mine(self, holder):
        return holder.startswith(f"{self.name} ")

    def _begin_process(self):
        self.provider = _Provider(self)
        self.cluster = Cluster(self.config, provider=self.provider, on_event=self._hear)

    def _hear(self, event):
        with contextlib.suppress(AttributeError):
            self.site.log(f"{self.name}: notice: {event.message}")
