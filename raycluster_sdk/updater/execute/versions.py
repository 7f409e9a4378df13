"""Finding out, as early as can be, that nodes would differ in their Ray or Python."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping

import attrs

from raycluster_sdk.concurrency import answering, for_each
from raycluster_sdk.errors import UnreachableError, VersionMismatchError
from raycluster_sdk.model.plan import Action, Change
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.requests import VersionSource
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.execute.context import ApplyContext


class StateLost(Exception):
    """The head turns out unable to resume its state, so the plan must be made again."""

    def __init__(self, change: Change, *, head_stopped: bool) -> None:
        self.change = change
        self.head_stopped = head_stopped


async def foresee(provider: Provider, diff: Diff, action: Action) -> Versions | None:
    """The versions that a node will start with, if they can be known before it is stopped."""
    snapshot = diff.snapshot
    node = Node(snapshot.specs[action.node], snapshot.states[action.node], Head())
    own_commands = bool(node.spec.settings.start_commands)
    may_install = own_commands or Step.SETUP in action.steps
    if Step.PULL not in action.steps:
        return None if may_install else await _ask(provider, node, "installed")
    if may_install:
        # The user's commands may install or pick another Ray. If they did not in the old image,
        # they are taken not to in the new one.
        container, running = node.state.container, _running_versions(diff)
        if container is None or running is None:
            return None
        old = attrs.evolve(node, spec=attrs.evolve(node.spec, image_id=container.image_id))
        if await _ask(provider, old, "image") != running:
            return None
    return await _ask(provider, node, "image")


async def foresee_head(provider: Provider, diff: Diff) -> None:
    """Raise `StateLost` if the plan resumes the head's state with other versions."""
    running, head = _running_versions(diff), diff.snapshot.layout.head
    action = next((each for each in diff.plan.actions if each.node == head), None)
    if running and action and Step.PULL in action.steps and not diff.starts_new_epoch:
        _check_resumable(running, await foresee(provider, diff, action))


async def check_before_stopping(context: ApplyContext, *, force: bool) -> None:
    diff, snapshot = context.diff, context.snapshot
    starting = [each for each in diff.plan.actions if Step.START in each.steps]
    spares_work = any(snapshot.is_running(each.node) for each in starting)
    images = {snapshot.specs[name].settings.image for name in diff.selection.wanted}
    if not spares_work and len(images) == 1:
        return
    running, found = _running_versions(diff), {}

    async def ask(action: Action) -> None:
        try:
            if versions := await foresee(context.provider, diff, action):
                found[action.node] = versions
        except UnreachableError:
            return

    await for_each(starting, ask)
    if running and not diff.starts_new_epoch:
        kept = set(diff.selection.wanted) - {each.node for each in starting}
        found |= {name: running for name in kept if snapshot.is_running(name)}
    if not force:
        _check_alike(context, found, "Nothing was stopped; force=True goes on regardless.")
    if running and not diff.starts_new_epoch:
        _check_resumable(running, found.get(snapshot.layout.head))


async def check_before_resuming(context: ApplyContext) -> None:
    """A new container may lack the store, and setup commands may have changed the versions."""
    head = context.head
    node = context.node(head.spec.name)
    if not context.diff.starts_new_epoch and head.gcs_epoch not in node.state.stores:
        raise StateLost(Change("stored state", "gone", "new"), head_stopped=True)
    if head.versions and not head.spec.settings.start_commands:
        _check_resumable(
            head.versions, await _ask(context.provider, node, "installed"), head_stopped=True
        )


async def explain_failed_start(context: ApplyContext, name: str) -> None:
    node, head = context.node(name), context.head
    if head.versions and not node.spec.settings.start_commands:
        versions = await _ask(context.provider, node, "installed")
        found = {head.spec.name: head.versions, name: versions or head.versions}
        _check_alike(context, found, f"So {name} could not join.")


async def has_own_folder(context: ApplyContext, name: str) -> bool:
    """Whether a worker's Ray is new enough to be known to honour its `--temp-dir`."""
    versions = await _ask(context.provider, context.node(name), "installed")
    return versions is None or [int(n) for n in re.findall(r"\d+", versions.ray)[:2]] >= [2, 61]


async def _ask(provider: Provider, node: Node, source: VersionSource) -> Versions | None:
    async with answering(node.name, "asking for its versions"):
        return await provider.versions(node, source)


def _running_versions(diff: Diff) -> Versions | None:
    record = diff.snapshot.states[diff.snapshot.layout.head].record
    return record.versions if record else None


def _check_resumable(
    before: Versions, after: Versions | None, *, head_stopped: bool = False
) -> None:
    if after is not None and after != before:
        raise StateLost(Change("versions", _text(before), _text(after)), head_stopped=head_stopped)


def _check_alike(context: ApplyContext, found: Mapping[str, Versions], outcome: str) -> None:
    env = context.snapshot.layout.config.env
    parts = 2 if env.get("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL") == "minor" else 3
    if len({(each.ray, *each.python.split(".")[:parts]) for each in found.values()}) < 2:
        return
    seen: collections.Counter[Versions] = collections.Counter()
    rows = [("node", "Ray", "Python")]
    for name in filter(found.__contains__, context.diff.selection.wanted):
        seen[found[name]] += 1
        if seen[found[name]] <= 20:
            rows.append((name, found[name].ray, found[name].python))
    width = max(len(row[0]) for row in rows)
    table = "".join(f"\n  {node:<{width}}  {ray:<10}  {python}" for node, ray, python in rows)
    raise VersionMismatchError(f"all nodes need the same Ray and Python versions. {outcome}{table}")


def _text(versions: Versions) -> str:
    return f"Ray {versions.ray}, Python {versions.python}"
