"""Proving the shared folder once for each node that an apply starts, as early as that can be."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from raycluster_sdk.errors import ConfigError, RayClusterError
from raycluster_sdk.model.plan import Action
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.checks.storage import needs_new_container, prove_storage
from raycluster_sdk.updater.execute.context import ApplyContext


async def prove_before_stopping(
    context: ApplyContext, starting: Mapping[str, Action]
) -> dict[str, RayClusterError]:
    """The errors of those nodes that can be tested now. The rest wait for their own start."""
    head = context.head.spec

    def is_set_up(action: Action) -> bool:
        """A new host's own commands may mount the folder. A running node is not stopped on hope."""
        return (
            {Step.INITIALIZE, Step.SETUP}.isdisjoint(action.steps)
            or context.snapshot.is_running(action.node)
            or bool(context.snapshot.specs[action.node].settings.image)
        )

    ready = [name for name, action in starting.items() if is_set_up(action)]
    head_starts = any(
        each.node == head.name and Step.START in each.steps for each in context.diff.plan.actions
    )
    if not (head.settings.shared_folder and ready) or (head_starts and head.name not in ready):
        return {}
    replaced = [name for name in ready if Step.CONTAINER in starting[name].steps]
    return await _prove(context, ready, replaced, last_chance=False)


async def prove_before_start(context: ApplyContext, name: str) -> None:
    """For a node that has only now got its machine, or run its setup."""
    if not context.head.spec.settings.shared_folder or name in context.storage_proven:
        return
    if failed := await _prove(context, [name], (), last_chance=True):
        raise failed[name]


async def _prove(
    context: ApplyContext, names: Collection[str], replaced: Collection[str], *, last_chance: bool
) -> dict[str, RayClusterError]:
    head = context.node(context.head.spec.name)
    readers = [context.node(name) for name in names if name != head.name]
    in_image = {
        node.name
        for node in (head, *readers)
        if needs_new_container(node) or (node.name in replaced and node.spec.settings.image)
    }
    found = await prove_storage(
        context.provider, head, readers, in_image=in_image, keep_folder=True
    )
    if not (heads := found[head.name]).ok:
        # A head that runs on is not to fail, but no worker can be proven against it.
        error = ConfigError(context.redact(f"{head.name}: {heads.message}"))
        return dict.fromkeys([head.name] if head.name in names else names, error)
    failed: dict[str, RayClusterError] = {}
    for name in names:
        finding = found[name]
        if not finding.ok:
            failed[name] = ConfigError(context.redact(f"{name}: {finding.message}"))
        elif finding.checked:
            context.storage_proven.add(name)
        elif last_chance:
            context.notice(name, f"shared_storage {finding.message}")
    return failed
