"""Finding out, as early as can be, that nodes would differ in their Ray or Python."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Mapping

from raycluster_sdk.concurrency import for_each
from raycluster_sdk.errors import VersionMismatchError
from raycluster_sdk.model.plan import Action
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.resuming import check_resumable
from raycluster_sdk.updater.observe.versions import (
    ask_versions,
    can_join,
    foresee,
    running_versions,
    version_change,
)


async def check_before_stopping(context: ApplyContext, *, force: bool) -> None:
    diff, snapshot = context.diff, context.snapshot
    starting = [each for each in diff.plan.actions if Step.START in each.steps]
    spares_work = any(snapshot.is_running(each.node) for each in starting)
    images = {snapshot.specs[name].settings.image for name in diff.selection.wanted}
    if not spares_work and len(images) == 1 and not context.built:
        return
    running, found = running_versions(diff), dict(context.built)

    async def ask(action: Action) -> None:
        # A node that cannot be asked fails at its own first step, or not at all.
        with contextlib.suppress(Exception):
            if versions := await foresee(context.provider, diff, action):
                found[action.node] = versions

    await for_each(starting, ask)
    if running and not diff.starts_new_epoch:
        kept = set(diff.selection.wanted) - {each.node for each in starting}
        found |= {name: running for name in kept if snapshot.is_running(name)}
    if not force:
        _check_alike(context, found, "Nothing was stopped; force=True goes on regardless.")
    if running and not diff.starts_new_epoch:
        check_resumable(version_change(running, found.get(snapshot.layout.head)), stopped=False)


async def explain_failed_start(context: ApplyContext, name: str) -> None:
    node, head = context.node(name), context.head
    if head.versions and not node.spec.settings.start_commands:
        versions = await ask_versions(context.provider, node, "installed")
        found = {head.spec.name: head.versions, name: versions or head.versions}
        _check_alike(context, found, f"So {name} could not join.")


async def has_own_folder(context: ApplyContext, name: str) -> bool:
    """Whether a worker's Ray is new enough to be known to honour its `--temp-dir`."""
    versions = await ask_versions(context.provider, context.node(name), "installed")
    return versions is None or [int(n) for n in re.findall(r"\d+", versions.ray)[:2]] >= [2, 61]


def _check_alike(context: ApplyContext, found: Mapping[str, Versions], outcome: str) -> None:
    names = [name for name in context.diff.selection.wanted if name in found]
    if all(can_join(context.snapshot.specs[x], found[x], found[names[0]]) for x in names):
        return
    seen: collections.Counter[Versions] = collections.Counter()
    rows = [("node", "Ray", "Python")]
    for name in names:
        seen[found[name]] += 1
        if seen[found[name]] <= 20:
            rows.append((name, found[name].ray, found[name].python))
    width = max(len(row[0]) for row in rows)
    table = "".join(f"\n  {node:<{width}}  {ray:<10}  {python}" for node, ray, python in rows)
    raise VersionMismatchError(f"all nodes need the same Ray and Python versions. {outcome}{table}")
