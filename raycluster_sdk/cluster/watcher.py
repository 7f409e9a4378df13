"""Looking for drift, and mending it with ordinary plans."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Hashable, Iterable

import attrs

from raycluster_sdk.autoscale.backoff import Backoff
from raycluster_sdk.cluster.access import Access
from raycluster_sdk.cluster.polling import Poller, check_interval
from raycluster_sdk.concurrency import compute
from raycluster_sdk.errors import (
    ApplyError,
    ClusterBusyError,
    RayClusterError,
    StalePlanError,
    UnreachableError,
    some,
)
from raycluster_sdk.model.plan import Action, Plan
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.decide.mending import Triage, triage
from raycluster_sdk.updater.decide.resolve import Layout, LocalFiles
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.local_files import mount_source, read_local_files
from raycluster_sdk.updater.observe.nodes import find
from raycluster_sdk.updater.observe.ray import api_of, with_nodes
from raycluster_sdk.updater.planner import make_diff

# Some drift shows neither on the head nor in Ray's list, such as a deleted session folder.
_ROUNDS_PER_SURVEY = 6


@contextlib.asynccontextmanager
async def watching(access: Access, interval: float) -> AsyncIterator[None]:
    check_interval(interval)
    layout = await access.session.layout(access.config, Intent())
    files = await read_local_files(access.config, access.session.scanner)
    async with Watcher(access, interval, layout, files).running():
        yield


class Watcher(Poller):
    """An idle round asks the head alone. Workers are visited when its answer has changed."""

    activity = "watching"

    def __init__(self, access: Access, interval: float, layout: Layout, files: LocalFiles) -> None:
        super().__init__(access, interval, layout.head)
        self._layout = layout
        self._backoff = Backoff(2 * interval)
        # The nodes whose latest mending failed.
        self._failed: set[str] = set()
        # Digests that our sources have had since the nodes last matched them.
        self._ours = _digests(files)
        # The signs at the last survey that left nothing to do, and the rounds since.
        self._calm: Hashable = None
        self._rounds = 0

    def forget(self) -> None:
        self._calm = None

    async def poll(self) -> None:
        access = self.access
        if access.is_changing:
            return
        if self._layout.config is not access.config:
            self._layout, self._calm = await access.session.layout(access.config, Intent()), None
            self.head = self._layout.head
        files = await read_local_files(access.config, access.session.scanner)
        self._ours |= _digests(files)
        signs, self._rounds = (_digests(files), await self._signs()), self._rounds + 1
        if signs == self._calm and self._rounds < _ROUNDS_PER_SURVEY:
            return
        self._calm, self._rounds = None, 0
        snapshot = await access.snapshot()
        if snapshot.layout.config is not self._layout.config:
            return
        snapshot = await compute(len(snapshot.specs), snapshot.with_files, files)
        snapshot = await self._with_ray(await access.session.pin_python_envs(snapshot))
        found = await self._triage(snapshot)
        if access.is_changing:
            return
        self._report(found)
        if found.intent is not None:
            await self._mend(found.intent)
        elif not found.deferred:
            self._calm = signs
            recorded = (state.record for state in snapshot.states.values() if state.record)
            still_there = {digest for record in recorded for digest in record.mounts.values()}
            self._ours = _digests(files) | (self._ours & still_there)

    async def _signs(self) -> Hashable:
        """What the head shows of the whole cluster."""
        provider, spec = self.access.provider, self._layout.spec(self.head)
        state = await find(provider, spec)
        alive = None
        with contextlib.suppress(UnreachableError):
            if state.head and (api := await api_of(provider, Node(spec, state, state.head))):
                alive = frozenset(node.node_id for node in await api.nodes())
        generation = state.record and state.record.roster.generation
        return alive, generation, state.head, state.raylet and state.raylet.node_id

    async def _with_ray(self, snapshot: Snapshot) -> Snapshot:
        try:
            return await with_nodes(self.access.provider, snapshot)
        except UnreachableError as error:
            return attrs.evolve(snapshot, dashboard_error=error.reason)

    async def _triage(self, snapshot: Snapshot) -> Triage:
        def decide() -> Triage:
            return triage(snapshot, set(self._with_others_files(snapshot)), self._is_paused)

        return await compute(len(snapshot.specs), decide)

    def _is_paused(self, action: Action) -> bool:
        """A node that started well must not run older files than the others meanwhile."""
        waits = action.node in self._failed or Step.START in action.steps
        return waits and self._backoff.holds(action.node)

    def _with_others_files(self, snapshot: Snapshot) -> Iterable[str]:
        for name, state in snapshot.states.items():
            record, spec = state.record, snapshot.specs[name]
            if record is None or name in snapshot.cordoned or not snapshot.layout.allows(name):
                continue
            there = {record.mounts[x] for x in spec.settings.file_mounts if x in record.mounts}
            if not there <= self._ours and record.mount_source != mount_source(spec):
                yield name

    def _report(self, found: Triage) -> None:
        nodes: dict[str, list[str]] = {}
        for name, why in sorted(found.waiting.items()):
            nodes.setdefault(why, []).append(name)
        for why, names in nodes.items():
            each = " For each:" if len(names) > 1 else " The reason:"
            self.notice(f"watching leaves {some(names)} alone and waits.{each} {why}", names[0])

    async def _mend(self, first: Intent) -> None:
        """Plan as `up` would. If anything moves before the lock is taken, the plan is stale."""
        access = self.access
        operation = access.operation()
        snapshot = await self._with_ray(await operation.look(first))
        intent = (await self._triage(snapshot)).intent
        if intent is None or intent.pinned_images != first.pinned_images:
            return
        plan = (await make_diff(access.provider, snapshot, intent)).plan
        async with self.changing:
            if plan and operation.config is access.config and not access.is_changing:
                await self._apply(plan, intent)

    async def _apply(self, plan: Plan, intent: Intent) -> None:
        names = [action.node for action in plan.actions]
        # A node that dies again soon is held back too, though its start succeeded.
        pausing = [action.node for action in plan.actions if Step.START in action.steps]
        try:
            async with self.access.changing() as operation:
                await operation.change(intent, "watch", Consent(reviewed=plan))
        except StalePlanError:
            return
        except ClusterBusyError as error:
            self.notice(f"watching waits: {error}")
            return
        except RayClusterError as error:
            pausing = list(error.failed) if isinstance(error, ApplyError) else names
            # The workers may yet be mended without the head.
            pausing = [self.head] if self.head in pausing else pausing
            self.notice(f"watching could not mend {some(pausing)}, and will try again: {error}")
            self._failed.update(pausing)
        else:
            self._failed.difference_update(names)
        for name in pausing:
            self._backoff.add(name)


def _digests(files: LocalFiles) -> frozenset[str]:
    return frozenset(tree.digest for tree in files.trees.values())
