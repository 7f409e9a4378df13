"""The things that a handover does to a cluster's sides, under its lock."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from raycluster_sdk.concurrency import for_each
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ApplyError, QueuedError, RayClusterError, UnreachableError
from raycluster_sdk.handover.traffic import rooms_of
from raycluster_sdk.model.applied import Sources
from raycluster_sdk.model.handover import Handover, HandoverPhase
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.memory import encode_line
from raycluster_sdk.model.names import Side
from raycluster_sdk.model.plan import Deletion
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.tree import Tree
from raycluster_sdk.node import steps
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.intent import Intent, Leave, Look, Retire, Rollback
from raycluster_sdk.updater.decide.sides import is_set_up_for, restarts_head
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.memory.jobs import keep_jobs
from raycluster_sdk.updater.memory.keepers import applied_config
from raycluster_sdk.updater.observe.ray import with_nodes
from raycluster_sdk.updater.operations import HandoverNeeded, Operation


@attrs.define
class Tally:
    """What the applies of one call have done, in all its rounds."""

    results: list[ApplyResult | ApplyError] = attrs.field(factory=list)
    kept: list[Kept] = attrs.field(factory=list)
    # Those of `serve.config`, which are no loss when their old side ends.
    applications: set[str] = attrs.field(factory=set)

    def all_kept(self) -> tuple[Kept, ...]:
        return tuple(dict.fromkeys((*self.kept, *(x for each in self.results for x in each.kept))))

    def deleted(self) -> tuple[Deletion, ...]:
        return tuple(dict.fromkeys(x for each in self.results for x in each.deleted))

    def failure(self, failed: Mapping[str, RayClusterError], back: Sequence[str]) -> ApplyError:
        return ApplyError(
            failed,
            rolled_back=back,
            interrupted=self.interrupted(),
            deleted=self.deleted(),
            kept=self.all_kept(),
        )

    def interrupted(self) -> tuple[Work, ...]:
        """Objects count only beside the work that may have owned them."""
        ended = dict.fromkeys(work for each in self.results for work in each.interrupted)
        lost = tuple(each for each in ended if each.application not in self.applications)
        return lost if any(each.kind != "objects" for each in lost) else ()


@attrs.define
class Sides:
    """`operation` has the caller's config, and holds the lock."""

    operation: Operation
    consent: Consent
    tally: Tally

    async def apply(self, operation: Operation, diff: Diff) -> None:
        """A worker that does not answer holds up nobody. The call's last apply reports it."""
        try:
            self.tally.results.append(await operation.apply(diff, self.consent))
        except ApplyError as error:
            self.tally.results.append(error)
            away = (isinstance(x, UnreachableError | QueuedError) for x in error.failed.values())
            if diff.snapshot.layout.head in error.failed or not all(away):
                raise

    async def change(self, operation: Operation, intent: Intent) -> None:
        diff = await operation.diff(intent)
        if restarts_head(diff) and not is_set_up_for(diff):
            # A source has changed since this side's head was started.
            raise HandoverNeeded
        if diff.plan.actions:
            await self.apply(operation, diff)

    async def as_it_was(self, side: Snapshot) -> Operation:
        """With the config that the side last took. Its sources have changed, and are not read."""
        ours, head = self.operation.config, side.layout.head
        provider, config = self.operation.session.provider, None
        if head in side.states and side.states[head].applied:
            config = await applied_config(provider, side.node(head))
        return self.operation.on(
            side.layout.side, _without_sources(config, ours) if config else ours
        )

    async def restart(self, operation: Operation, only: Collection[str] | None = None) -> None:
        """Start the stopped nodes of a side, each on the image build that it has."""
        side = await operation.look(Look())
        states = {
            x: state for x, state in side.states.items() if state.record and state.record.fields
        }
        images = {
            name: (image, state.container.image_id)
            for name, state in states.items()
            if state.container and (image := side.specs[name].settings.image)
        }
        stopped = frozenset(only or (x for x, state in states.items() if state.raylet is None))
        await self.change(operation, Rollback(nodes=stopped, images=images))

    async def mend_other(self, live: Snapshot) -> None:
        """Restart the other side's dead workers. Its jobs and requests may need them for hours."""
        other = live.other
        if other and other.running_head() and not all(map(other.is_running, live.elsewhere)):
            try:
                await self.restart(await self.as_it_was(other), live.elsewhere)
            except RayClusterError as error:
                self.operation.notice(live, f"the other side could not be mended: {error}")

    async def leave(self, side: Snapshot, workers: Collection[str]) -> None:
        await self.change(await self.as_it_was(side), Leave(frozenset(workers)))

    async def retire(self, side: Snapshot, names: Collection[str]) -> None:
        if side.layout.head in names:
            await keep_jobs(self.operation.session.provider, side)
        await self.change(await self.as_it_was(side), Retire(frozenset(names)))

    async def mark(self, side: Side, phase: HandoverPhase | None, summary: str = "") -> None:
        """Write the phase into a side's roster."""
        operation = self.operation.on(side)
        handover = Handover(phase) if phase else None
        snapshot = await operation.look(Look())
        await operation.revise(snapshot, lambda records: records.mark_handover(handover), summary)

    async def make_live(self, side: Side, phase: HandoverPhase, summary: str) -> None:
        """The write to this side's head is the moment from which new jobs go there."""
        operation = self.operation.on(side)
        snapshot = await operation.look(Look())
        other = snapshot.other.roster if snapshot.other else None
        await operation.revise(
            snapshot,
            lambda records: records.mark_handover(Handover(phase), overtaking=other),
            summary,
        )
        self.operation.roster = operation.roster

    async def save_files(self, side: Snapshot, coming: Snapshot) -> None:
        """On the nodes that run for `side`, save what the specs of `coming` will change."""

        async def save(node: Node) -> None:
            record, spec = node.state.record, coming.specs.get(node.name)
            wanted = spec.settings.file_mounts if spec else {}
            trees: dict[str, Tree | None] = {
                target: wanted[target].tree if target in wanted else None
                for target, digest in (record.mounts if record else {}).items()
                if target not in wanted or wanted[target].tree.digest != digest
            }
            if trees:
                await self._perform(node, steps.SaveFiles(trees))

        await for_each([side.node(x) for x, state in side.states.items() if state.raylet], save)

    async def restore_files(self, side: Snapshot, names: Iterable[str]) -> None:
        async def restore(node: Node) -> None:
            record, is_stopped = (
                node.state.record,
                node.state.container and not node.state.container_runs,
            )
            if record and record.mounts and not is_stopped:
                self.tally.kept += await self._perform(node, steps.RestoreFiles())

        await for_each([side.node(name) for name in names if name in side.states], restore)

    async def reserve_gpus(self, side: Snapshot, *, reserved: bool) -> None:
        head = side.running_head()
        side = side if side.alive else await with_nodes(self.operation.session.provider, side)
        if head and (rooms_of(side).get(head.name, {}).get("GPU") or _asks_for_gpus(head)):
            await self._perform(head, steps.ReserveGpus(reserved))

    async def _perform(self, node: Node, step: steps.NodeStep[steps.Result]) -> steps.Result:
        return await self.operation.session.provider.driver(node).perform(step, steps.Reporter())


def _asks_for_gpus(head: Node) -> bool:
    settings = head.spec.settings
    return bool(settings.resources.get("GPU") or settings.start_params.get("num-gpus"))


def _without_sources(applied: ClusterConfig, ours: ClusterConfig) -> ClusterConfig:
    """With this caller's way in, and its limits."""
    known = Sources.of(applied).by_key
    elsewhere = Sources(
        {key: attrs.evolve(x, machine="", path=x.path and "/") for key, x in known.items()}
    )
    sources = encode_line(elsewhere).decode()
    changes = {"auth": ours.auth, "update": ours.update, "applied_sources": sources}
    for key, value in changes.items():
        object.__setattr__(applied, key, value)
    return applied
