"""A second look at the nodes whose files a plan will sync, to learn which files that touches."""

from __future__ import annotations

import attrs

from raycluster_sdk.concurrency import answering, for_each
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot


def has_outdated_mounts(snapshot: Snapshot) -> bool:
    """Whether any node holds an earlier version of one of its mounts."""
    return any(
        found.digest != mount.tree.digest
        for name, state in snapshot.states.items()
        for target, mount in snapshot.specs[name].settings.file_mounts.items()
        if not mount.tree.lacking and (found := (state.mounts or {}).get(target))
    )


def nodes_to_sync(plan: Plan) -> list[str]:
    syncing = (action for action in plan.actions if Step.FILES in action.steps)
    return [action.node for action in syncing if Step.ACQUIRE not in action.steps]


async def with_mount_changes(provider: Provider, snapshot: Snapshot, names: list[str]) -> Snapshot:
    """Fill in `MountState.changes` on the named nodes, where the provider can tell."""
    states = dict(snapshot.states)

    async def visit(name: str) -> None:
        try:
            async with answering(name, "comparing its files"):
                mounts = await provider.driver(snapshot.node(name)).preview_files()
        except ConfigError:
            raise
        except Exception:
            return  # The plan says that the files are unknown, and the sync reports the fault.
        states[name] = attrs.evolve(states[name], mounts=mounts)

    await for_each(names, visit)
    return attrs.evolve(snapshot, states=states)
