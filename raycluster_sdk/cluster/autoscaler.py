"""Reading Ray's reports, asking the policy, and acting on its answer."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Sequence

from raycluster_sdk.autoscale.inventory import WorkerInventory, groups_of, take_inventory
from raycluster_sdk.autoscale.moves import Move, Mover, check_decision
from raycluster_sdk.autoscale.packing import Shape, shape_of
from raycluster_sdk.autoscale.policy import default_policy
from raycluster_sdk.autoscale.sizes import Sizes
from raycluster_sdk.autoscale.view import Decision, GroupView, NodeView, Policy, View
from raycluster_sdk.cluster.polling import Duty, Loop, check_interval, describe
from raycluster_sdk.concurrency import compute, now
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    ApplyError,
    ClusterBusyError,
    ConfigError,
    QueuedError,
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.events import Scaled, UnmetDemand
from raycluster_sdk.model.ray_api import Load, RayApi, Resources
from raycluster_sdk.updater.decide.intent import Scale
from raycluster_sdk.updater.decide.snapshot import Snapshot

_log = logging.getLogger("raycluster_sdk")
_FIRST_PAUSE_POLLS = 5
# Ray reports every 5 s.
_SILENCE_S = 30


@contextlib.asynccontextmanager
async def autoscaling(loop: Loop, policy: Policy | None, interval: float) -> AsyncIterator[None]:
    check_interval(interval)
    if policy is not None and not callable(policy):
        raise ConfigError(f"policy must be a function from a View to a Decision, not {policy!r}")
    groups_of(await loop.handle.layout())
    await loop.handle.head_with_dashboard()
    async with loop.running(Autoscaler(loop, policy or default_policy, interval)):
        yield


class Autoscaler(Duty):
    activity = "autoscaling"

    def __init__(self, loop: Loop, policy: Policy, interval: float) -> None:
        super().__init__(loop, interval)
        self._policy = policy
        self._mover = Mover(loop.backoff, _FIRST_PAUSE_POLLS * interval)
        self._sizes = Sizes()
        self._inventory: WorkerInventory | None = None
        # The snapshot that the inventory was taken from.
        self._counted: Snapshot | None = None
        # The latest report's time by the head's clock, and when we first saw it by ours.
        self._report: float | None = None
        self._heard = now()
        self._idle_since: dict[str, float] = {}
        self._unmet: set[Shape] = set()

    def reset(self) -> None:
        # Nobody saw what the workers did meanwhile.
        self._idle_since.clear()

    async def act(self, snapshot: Snapshot) -> None:
        api, inventory = await self.handle.api(), self._inventory
        if inventory is None or snapshot is not self._counted:
            await self._recount(api, snapshot)
        elif load := await self._next_report(api):
            await self._follow(inventory, await self._view(api, inventory, load))

    async def _recount(self, api: RayApi, snapshot: Snapshot) -> None:
        head = snapshot.layout.head
        if snapshot.alive is None:
            silent = UnreachableError(head, snapshot.dashboard_error or "Ray lists no nodes")
            raise snapshot.unreachable.get(head, silent)
        inventory = await compute(len(snapshot.specs), take_inventory, snapshot, self._inventory)
        self._inventory = inventory
        for name in inventory.died:
            self._mover.pause(name)
            self.loop.notice(f"Ray has lost the worker {name}", name)
        for group in inventory.groups.values():
            self._sizes.learn(group.settings, (node.resources for node in group.running.values()))
        # The head's clock is not ours. Only the report after this one is sure to be newer.
        await self._next_report(api)
        self._counted = snapshot

    async def _next_report(self, api: RayApi) -> Load | None:
        load = await api.load()
        if load is not None and load.time != self._report:
            self._report, self._heard = load.time, now()
            return load
        if now() - self._heard > _SILENCE_S:
            self._idle_since.clear()
            self.loop.notice(
                "autoscaling waits for Ray to report its demand. The head must run Ray's monitor:"
                " no --no-monitor, and no RAY_enable_autoscaler_v2"
            )
        return None

    async def _view(self, api: RayApi, inventory: WorkerInventory, load: Load) -> View:
        groups, began = inventory.groups.values(), now()
        group_of = {node.node_id: group for group in groups for node in group.running.values()}
        used = {each: load.used[each].keys() for each in group_of if each in load.used}
        quiet = {each for each in used if used[each] <= {"object_store_memory"}}
        idle = {each for each in quiet if not used[each]}
        # An actor may hold no resources, and objects may be Ray's own. Listing work is slow, so
        # only ask where it matters.
        if any(len(group_of[each].running) > group_of[each].least for each in quiet):
            # Where Ray has too many objects to list, its report has said which nodes hold none.
            listed = [x for x in await api.work() if not (x.assumed and x.kind == "objects")]
            idle |= quiet & {work.node for work in listed if work.kind == "objects"}
            idle -= {work.node for work in listed if not work.internal}
        self._idle_since = {each: self._idle_since.get(each, began) for each in idle}
        in_demand = {name for shape in _shapes(load) for name in shape}
        return View(
            nodes=tuple(
                NodeView(
                    name=inventory.names.get(node_id, node_id),
                    group=group_of[node_id].name if node_id in group_of else None,
                    resources=dict(node.resources),
                    used=load.used.get(node_id, {}),
                    idle_s=began - self._idle_since[node_id] if node_id in idle else None,
                )
                for node_id, node in inventory.alive.items()
            ),
            groups={
                group.name: GroupView(
                    running=len(group.running),
                    max_workers=(ceiling := self._mover.ceiling(group)),
                    min_workers=min(group.least, ceiling),
                    resources=self._sizes.of(group.settings, in_demand),
                )
                for group in groups
            },
            pending=load.pending,
            placement_groups=load.placement_groups,
            requested=load.requested,
            idle_timeout_s=inventory.config.idle_timeout_minutes * 60,
            upscaling_speed=inventory.config.upscaling_speed,
        )

    async def _follow(self, inventory: WorkerInventory, view: View) -> None:
        size = len(view.nodes) + sum(1 for _ in _shapes(view))
        try:
            answer: Decision = await compute(size, self._policy, view)
            decision = check_decision(answer, inventory.config.worker_groups.keys() | view.groups)
            self._report_unmet(view, decision.unmet)
            move = self._mover.next_move(inventory, view, decision)
        except Exception as error:
            _log.debug("the autoscaling policy failed", exc_info=True)
            self.loop.notice(f"the autoscaling policy failed: {describe(error)}")
            return
        if move:
            await self._make(move, inventory.config)

    async def _make(self, move: Move, config: ClusterConfig) -> None:
        group, before = move.group.name, len(move.group.running)
        after = before
        count = move.count + move.group.unavailable
        intent = Scale(group, count, move.release, automatic=True)
        try:
            if await self.change(config, intent, "scale"):
                after = move.count
        except ClusterBusyError as error:
            self.loop.notice(f"autoscaling waits: {error}")
        except RayClusterError as error:
            # Giving up on a queued worker would cost it its place.
            failures = error.failed.values() if isinstance(error, ApplyError) else [error]
            if not all(isinstance(each, QueuedError) for each in failures):
                self._mover.blame(move, error)
            self.loop.notice(f"autoscaling could not bring {group} to {move.count}: {error}")
            if isinstance(error, ApplyError):
                after = move.running_after(error.succeeded)
        if after != before:
            self.loop.emit(Scaled(config.cluster_name, self.loop.head, group, before, after))

    def _report_unmet(self, view: View, unmet: Sequence[Resources]) -> None:
        """A shape is reported once for as long as Ray goes on asking for it."""
        shapes = dict.fromkeys(map(shape_of, unmet))
        if self._unmet:
            self._unmet &= {*shapes, *map(shape_of, _shapes(view))}
        if shapes.keys() - self._unmet:
            self._unmet.update(shapes)
            cluster = self.handle.config.cluster_name
            self.loop.emit(UnmetDemand(cluster, self.loop.head, tuple(map(dict, shapes))))


def _shapes(demand: Load | View) -> Iterator[Resources]:
    yield from demand.pending
    yield from demand.requested
    for _, bundles in demand.placement_groups:
        yield from bundles
