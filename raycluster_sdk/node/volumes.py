"""A node's volumes on one engine: finding them, choosing one for each mount, deleting them.

A volume is named after the node and the mount target that it was made for. It cannot be renamed,
so when either is written another way, the container's labels and the record say what it serves.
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


@attrs.frozen
class NodeVolumes:
    """The volumes with the node's labels, and those that it has inherited."""

    spec: NodeSpec
    engine: Engine
    kind: str

    def name_for(self, target: str, node: str | None = None) -> str:
        """The name of a volume that is made for a mount's target, by default on this node."""
        node = node or self.spec.name
        suffix = digest([{**shared_labels(self.spec), NODE_LABEL: node}, target], 8)
        return f"raycluster-{slug(self.spec.cluster)}-{slug(node)}-{suffix}"

    async def observe(self, state: NodeState, mounted: Sequence[Volume]) -> NodeState:
        """Add this engine's volumes to `state`. `mounted` are those of the node's container."""
        listed = await objects.list_volumes(self.engine, shared_labels(self.spec))
        record = state.record
        targets = (STATE_TARGET, *(record.mounts if record else ()))
        own = []
        for volume, node in self._own(listed, state, mounted).items():
            made_for = (each for each in targets if self.name_for(each, node) == volume.name)
            target = next(made_for, None) if volume.target is None else volume.target
            own.append(attrs.evolve(volume, target=target))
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
        for target in paths.keys() - names.keys():
            names[target] = _unused(self.name_for(target), taken)
            await objects.create_volume(self.engine, names[target], node_labels(self.spec))
        return [
            Volume(name=names[target], engine=self.kind, target=target, path=path)
            for target, path in paths.items()
        ]

    async def delete(self, state: NodeState) -> None:
        """Delete all of the node's volumes. No container may use them."""
        listed = await objects.list_volumes(self.engine, shared_labels(self.spec))
        for volume in self._own(listed, state, state.volumes):
            await objects.delete_volume(self.engine, volume.name)

    def _own(
        self, listed: Iterable[Any], state: NodeState, seen: Iterable[Volume]
    ) -> dict[Volume, str]:
        """The listed volumes that are the node's, each with the node that it was made for."""
        makers = {each["Name"]: each["Labels"].get(NODE_LABEL, "") for each in listed}
        labelled = (
            Volume(name=name, engine=self.kind)
            for name, node in sorted(makers.items())
            if node == self.spec.name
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
