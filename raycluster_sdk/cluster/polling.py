"""The one loop that `autoscale` and `watch` run in, for as long as their blocks last."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Hashable

import attrs

from raycluster_sdk.autoscale.backoff import Backoff
from raycluster_sdk.cluster.handle import ClusterHandle
from raycluster_sdk.concurrency import cancel, now
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError, NotRunningError, RayClusterError, UnreachableError
from raycluster_sdk.events import Notice
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.ray import api_of, with_nodes, with_work

_log = logging.getLogger("raycluster_sdk")
# A worker shows in Ray a moment before its start is recorded, and the caller may leave just then.
_GRACE_S = 2
_REPEAT_NOTICE_S = 600
_ROUNDS_PER_SURVEY = 6


class Duty(abc.ABC):
    """What one block does with each look at the cluster."""

    # What it does, for messages.
    activity: str
    # Whether it cares about drift that Ray does not report, such as a deleted session folder.
    seeks_drift = False

    def __init__(self, loop: Loop, interval: float) -> None:
        self.loop = loop
        self.handle = loop.handle
        self.interval = interval
        # Held during its change to the cluster.
        self.changing = asyncio.Lock()

    @abc.abstractmethod
    async def act(self, snapshot: Snapshot) -> None:
        """One round. The snapshot is the same object until the nodes are visited again."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Drop what was learnt, since a round has failed."""

    async def change(
        self, config: ClusterConfig, intent: Intent, name: str, consent: Consent | None = None
    ) -> bool:
        """False, with nothing done, if the caller's own change has overtaken the decision."""
        async with self.changing:
            if self.loop.is_overtaken(config):
                return False
            async with self.handle.changing() as operation:
                self.loop.look_again()
                await operation.change(intent, name, consent)
        return True


class Loop:
    """Duties take their rounds in turn, and share one look at the cluster and one back-off.

    A round asks the head alone. The workers are visited when its answer has changed.
    """

    def __init__(self, handle: ClusterHandle) -> None:
        self.handle = handle
        self.emit = handle.session.hub.emit
        # The head's name, for events.
        self.head = HEAD
        self.backoff = Backoff()
        self._duties = 0
        self._begin()

    def _begin(self) -> None:
        """A later block may run on another event loop, and knows nothing of this one's."""
        self.backoff.clear()
        self._turn = asyncio.Lock()
        self._noticed: dict[str, float] = {}
        self._snapshot: Snapshot | None = None
        self._signs: Hashable = None
        self._rounds = 0

    @contextlib.asynccontextmanager
    async def running(self, duty: Duty) -> AsyncIterator[None]:
        """At the block's end, a change that is under way gets a moment, and no other begins."""
        if not self._duties:
            self._begin()
        self._duties += 1
        task = asyncio.create_task(self._run(duty))
        try:
            yield
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_S):
                    await duty.changing.acquire()
        finally:
            self._duties -= 1
            await cancel(task)

    def look_again(self) -> None:
        """Visit the nodes in the next round."""
        self._snapshot = None

    def is_overtaken(self, config: ClusterConfig) -> bool:
        """Whether the caller is changing the cluster, or has given it another config."""
        return self.handle.is_changing or config is not self.handle.config

    def notice(self, message: str, node: str | None = None) -> None:
        """Emit a notice, unless the same one has come lately."""
        config = self.handle.config
        self._noticed = {text: end for text, end in self._noticed.items() if end > now()}
        if message not in self._noticed:
            self._noticed[message] = now() + _REPEAT_NOTICE_S
            text = Redactor.of(config)(message)
            self.emit(Notice(config.cluster_name, node or self.head, text))

    async def with_ray(self, snapshot: Snapshot) -> Snapshot:
        """Add Ray's nodes and, since it may hold a drained worker, its work."""
        provider = self.handle.provider
        try:
            snapshot = await with_nodes(provider, snapshot)
            return await with_work(provider, snapshot) if _has_drain(snapshot) else snapshot
        except UnreachableError as error:
            return attrs.evolve(snapshot, dashboard_error=error.reason)

    async def _run(self, duty: Duty) -> None:
        while True:
            async with self._turn:
                try:
                    if snapshot := await self._look(duty):
                        await duty.act(snapshot)
                except Exception as error:
                    if not isinstance(error, RayClusterError):
                        _log.debug("%s failed", duty.activity, exc_info=True)
                    self.handle.forget()
                    self.look_again()
                    duty.reset()
                    self.notice(f"{duty.activity} will try again: {describe(error)}")
            await asyncio.sleep(duty.interval)

    async def _look(self, duty: Duty) -> Snapshot | None:
        """None while the caller changes the cluster."""
        handle, config, last = self.handle, self.handle.config, self._snapshot
        if handle.is_changing:
            self.look_again()
            return None
        self.head = (await handle.layout()).head
        if duty.seeks_drift:
            handle.forget()
        signs = await self._ask_head()
        self._rounds += duty.seeks_drift or (last is not None and _has_drain(last))
        # A node may have mended during its pause.
        is_due = bool(self.backoff.just_ended()) or self._rounds >= _ROUNDS_PER_SURVEY
        if last is None or is_due or signs != self._signs or last.layout.config is not config:
            self._snapshot, self._signs, self._rounds = None, signs, 0
            self._snapshot = await self.with_ray(await handle.snapshot())
        if self.is_overtaken(config):
            self.look_again()
        return self._snapshot

    async def _ask_head(self) -> Hashable:
        """What the head shows of the whole cluster."""
        try:
            head = await self.handle.node(HEAD)
        except NotRunningError:
            return None
        state, alive = head.state, None
        with contextlib.suppress(UnreachableError):
            if state.head and (api := await api_of(self.handle.provider, head)):
                alive = frozenset(node.node_id for node in await api.nodes())
        generation = state.record and state.record.roster.generation
        return alive, generation, state.head, state.raylet and state.raylet.node_id


def check_interval(interval: object) -> None:
    if not isinstance(interval, int | float) or not 0 < interval < math.inf:
        raise ConfigError(f"interval must be a number of seconds above 0, not {interval!r}")


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, RayClusterError) else f"{type(error).__name__}: {error}"


def _has_drain(snapshot: Snapshot) -> bool:
    return any(map(snapshot.is_draining, snapshot.states))
