"""A node's volumes on one engine: finding them, and choosing one for each mount.

A volume is named after the node and the mount target that it was made for. It cannot be renamed,
so when either is written another way, the container's labels and the record say what it serves.
The state volume is made first and deleted last. Without it, the others are merely kept.
"""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.volume import STATE_TARGET, Volume, merge_volumes
from raycluster_sdk.node.labels import NODE_LABEL, node_labels, shared_labels
from raycluster_sdk.runners.engine import objects
from raycluster_sdk.runners.engine.client import Engine

# The target that a volume was made for.
TARGET_LABEL = "raycluster.target"


def volume_name(labels: Mapping[str, str], cluster: str, node: str, target: str) -> str:
    """`labels` are those that all of the cluster's things have."""
    suffix = digest([{**labels, NODE_LABEL: node}, target], 8)
    return f"raycluster-{slug(cluster)}-{slug(node)}-{suffix}"


@attrs.frozen
class NodeVolumes:
    """The volumes with the node's labels, and those that it has inherited."""

    spec: NodeSpec
    engine: Engine
    kind: str

    def name_for(self, target: str, node: str | None = None) -> str:
        """The name of a volume that is made for a mount's target, by default on this node."""
        return volume_name(
            shared_labels(self.spec), self.spec.cluster, node or self.spec.name, target
        )

    async def observe(self, state: NodeState, mounted: Sequence[Volume]) -> NodeState:
        """Add this engine's volumes to `state`. `mounted` are those of the node's container."""
        listed = await objects.list_volumes(self.engine, shared_labels(self.spec))
        own = self._with_targets(self._own(listed, state, mounted), state)
        if not (state.present or mounted) and all(each.holds_user_files for each in own):
            # They were kept when the node went.
            own = []
        # Only a listed host can inherit volumes.
        others = {each["Name"] for each in listed} if self.spec.login else set()
        return attrs.evolve(
            state,
            volumes=(*state.volumes, *own),
            other_volumes=state.other_volumes | (others - {volume.name for volume in own}),
        )

    async def provide(self, state: NodeState, paths: Mapping[str, str], home: str) -> list[Volume]:
        """A volume for each target in `paths`: the one that has served it, or else a new one."""
        listed = await objects.list_volumes(self.engine, shared_labels(self.spec))
        free = self._own(listed, state, state.volumes)
        taken = {each["Name"] for each in listed}

        def made_for(volume: Volume, targets: Iterable[str]) -> bool:
            return any(self.name_for(each, free[volume]) == volume.name for each in targets)

        # The target comes before the path, since `~` moves with the image's user.
        rules: Sequence[Callable[[Volume, str], bool]] = (
            lambda volume, target: volume.target is not None and _same(volume.target, target),
            lambda volume, target: volume.path == paths[target],
            lambda volume, target: made_for(volume, [target]),
            lambda volume, target: made_for(volume, _spellings(paths[target], home)),
        )
        names: dict[str, str] = {}
        for fits, target in itertools.product(rules, paths):
            if target not in names and (found := next((v for v in free if fits(v, target)), None)):
                names[target] = found.name
                del free[found]
        for target in paths:
            if target not in names:
                names[target] = await self._create(target, taken)
        return [
            Volume(name=names[target], engine=self.kind, target=target, path=path)
            for target, path in paths.items()
        ]

    async def create(self, target: str) -> Volume:
        listed = await objects.list_volumes(self.engine, shared_labels(self.spec))
        name = await self._create(target, {each["Name"] for each in listed})
        return Volume(name=name, engine=self.kind, target=target)

    async def own(self, state: NodeState) -> list[Volume]:
        """The node's volumes as they are now, with the state volume last."""
        listed = await objects.list_volumes(self.engine, shared_labels(self.spec))
        found = self._with_targets(self._own(listed, state, state.volumes), state)
        return sorted(found, key=lambda volume: not volume.holds_user_files)

    async def _create(self, target: str, taken: Collection[str]) -> str:
        name = _unused(self.name_for(target), taken)
        labels = {**node_labels(self.spec), TARGET_LABEL: target}
        await objects.create_volume(self.engine, name, labels)
        return name

    def _with_targets(self, volumes: Mapping[Volume, str], state: NodeState) -> list[Volume]:
        """The name tells the target of one that an earlier release made."""
        targets = (STATE_TARGET, *(state.record.mounts if state.record else ()))
        targets += tuple(each.rstrip("/") or "/" for each in self.spec.settings.file_mounts)
        found = []
        for volume, node in volumes.items():
            made_for = (each for each in targets if self.name_for(each, node) == volume.name)
            target = next(made_for, None) if volume.target is None else volume.target
            found.append(attrs.evolve(volume, target=target))
        return found

    def _own(
        self, listed: Sequence[Any], state: NodeState, seen: Iterable[Volume]
    ) -> dict[Volume, str]:
        """The listed volumes that are the node's, each with the node that it was made for."""
        makers = {each["Name"]: each["Labels"].get(NODE_LABEL, "") for each in listed}
        labelled = (
            Volume(name=each["Name"], engine=self.kind, target=each["Labels"].get(TARGET_LABEL))
            for each in sorted(listed, key=lambda each: each["Name"])
            if makers[each["Name"]] == self.spec.name
        )
        known = merge_volumes(seen, state.record.volumes if state.record else (), labelled)
        return {
            volume: makers[volume.name]
            for volume in known
            if volume.engine == self.kind and volume.name in makers
        }


def _same(target: str, other: str) -> bool:
    return target == other or ("" not in (target, other) and _bare(target) == _bare(other))


def _bare(target: str) -> str:
    return posixpath.normpath("." + target[1:] if target.startswith("~") else target)


def _spellings(path: str, home: str) -> list[str]:
    """The usual ways in which a config writes a path."""
    relative = posixpath.relpath(path, home)
    return [path, posixpath.normpath(f"~/{relative}"), relative, f"./{relative}"]


def _unused(name: str, taken: Collection[str]) -> str:
    """A volume of the usual name may serve another target by now."""
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(each for each in candidates if each not in taken)
