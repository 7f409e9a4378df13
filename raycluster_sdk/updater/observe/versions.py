"""Asking which Ray and Python a node has, or will have after a change."""

from __future__ import annotations

import attrs

from raycluster_sdk.concurrency import answering
from raycluster_sdk.model.plan import Action, Change
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.requests import VersionSource
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.diff import Diff


async def ask_versions(provider: Provider, node: Node, source: VersionSource) -> Versions | None:
    if node.state.lacks_machine:
        return None
    async with answering(node.name, "asking for its versions"):
        return await provider.driver(node).versions(source)


def running_versions(diff: Diff) -> Versions | None:
    record = diff.snapshot.states[diff.snapshot.layout.head].record
    return record.versions if record else None


async def foresee(provider: Provider, diff: Diff, action: Action) -> Versions | None:
    """The versions that a node will start with, if they can be known before it is stopped."""
    if Step.ACQUIRE in action.steps:
        return None
    snapshot = diff.snapshot
    node = Node(snapshot.specs[action.node], snapshot.states[action.node], Head())
    if Step.BUILD in action.steps:
        return None  # The build tells.
    own_commands = bool(node.spec.settings.start_commands)
    may_install = own_commands or not {Step.INITIALIZE, Step.SETUP}.isdisjoint(action.steps)
    if Step.PULL not in action.steps:
        return None if may_install else await ask_versions(provider, node, "installed")
    if may_install:
        # The user's commands may install or pick another Ray. If they did not in the old image,
        # they are taken not to in the new one.
        container, running = node.state.container, running_versions(diff)
        if container is None or running is None:
            return None
        old = attrs.evolve(node, spec=attrs.evolve(node.spec, image_id=container.image_id))
        if await ask_versions(provider, old, "image") != running:
            return None
    return await ask_versions(provider, node, "image")


async def foresee_new_versions(provider: Provider, diff: Diff) -> Change | None:
    """How a head that is to resume its state would change versions, which rules that out."""
    running, head = running_versions(diff), diff.snapshot.layout.head
    action = next((each for each in diff.plan.actions if each.node == head), None)
    if running and action and Step.PULL in action.steps and not diff.starts_new_epoch:
        return version_change(running, await foresee(provider, diff, action))
    return None


def version_change(before: Versions, after: Versions | None) -> Change | None:
    if after is None or after == before:
        return None
    return Change("versions", *(f"Ray {x.ray}, Python {x.python}" for x in (before, after)))
