"""Finding out, as early as can be, that nodes would differ in their Ray or Python."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Mapping, Sequence

from raycluster_sdk.concurrency import for_each
from raycluster_sdk.errors import ConfigError, Problem, RayClusterError, VersionMismatchError
from raycluster_sdk.model.facts import release_of
from raycluster_sdk.model.plan import Action
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node.steps import TryOut
from raycluster_sdk.updater.checks.software import check_token, compare_versions
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.perform import perform
from raycluster_sdk.updater.execute.resuming import check_resumable
from raycluster_sdk.updater.observe.versions import (
    ask_versions,
    foresee,
    running_versions,
    version_change,
)


class VersionGate:
    """Learns what each node will run: before anything stops, and again after a trial."""

    def __init__(self, context: ApplyContext) -> None:
        self._context = context
        self._found: dict[str, Versions] = {}

    async def before_stopping(self) -> None:
        context, diff, snapshot = self._context, self._context.diff, self._context.snapshot
        starting = [each for each in diff.plan.actions if Step.START in each.steps]
        spares_work = any(snapshot.is_running(each.node) for each in starting)
        images = {snapshot.specs[name].settings.image for name in diff.selection.wanted}
        if not spares_work and len(images) == 1 and not context.built:
            return
        self._found |= context.built

        async def ask(action: Action) -> None:
            # A node that cannot be asked fails at its own first step, or not at all.
            with contextlib.suppress(Exception):
                if versions := await foresee(context.provider, diff, action):
                    self._found[action.node] = versions

        await for_each(starting, ask)
        if (running := running_versions(diff)) and not diff.starts_new_epoch:
            kept = set(diff.selection.wanted) - {each.node for each in starting}
            self._found |= {name: running for name in kept if snapshot.is_running(name)}
        await for_each(self._in_doubt(starting), self._try_out)
        self._judge("Nothing was stopped.")

    def _in_doubt(self, starting: Sequence[Action]) -> list[list[str]]:
        """Sets of alike nodes whose setup must be run to tell, as it may install another Ray."""
        context, found, head = self._context, self._found, self._context.snapshot.layout.head
        alike: dict[object, list[str]] = {}
        for action in starting:
            node = context.node(action.node)
            if Step.PULL in action.steps and node.state.container and node.trial_commands:
                key = (node.spec.settings.image, node.trial_commands)
                alike.setdefault(key, []).append(node.name)
        if not _are_alike(context, found):
            return list(alike.values())
        # A worker that cannot join halts its rollout, whereas a head would leave all of them out.
        is_tried_later = any(Step.TRIAL in action.steps for action in starting)
        is_unknown = bool(found) and head not in found and not is_tried_later
        return [names for names in alike.values() if is_unknown and head in names]

    async def _try_out(self, alike: Sequence[str]) -> None:
        context, name = self._context, alike[0]
        context.notice(name, "running its setup in a throwaway container, to learn its versions")
        try:
            if versions := await perform(context, name, TryOut()):
                self._found |= dict.fromkeys(alike, versions)
        except RayClusterError as error:
            context.notice(name, f"its versions could not be learnt that way: {error}")

    async def after_trial(self, set_up: Collection[str]) -> None:
        """The nodes that are `set_up` have run their commands, and show what those install."""
        context = self._context
        self._found |= context.built
        await for_each(set_up, self._ask_installed)
        if not _are_alike(context, self._found):
            # Hosts that share a home folder may share what was installed.
            bare = (x for x in self._found if not context.snapshot.specs[x].settings.image)
            await for_each([x for x in bare if x not in context.built], self._ask_installed)
        self._judge("The setup was tried, and the head was not stopped.")

    async def _ask_installed(self, name: str) -> None:
        node = self._context.node(name)
        if not node.spec.settings.start_commands:
            with contextlib.suppress(RayClusterError):
                if versions := await ask_versions(self._context.provider, node, "installed"):
                    self._found[name] = versions

    def _judge(self, outcome: str) -> None:
        diff, found, head = self._context.diff, self._found, self._context.snapshot.layout.head
        _check_alike(self._context, found, outcome)
        if head in found:
            for finding in check_token(diff.snapshot.specs[head], found[head].ray):
                raise ConfigError([Problem(f"{finding.message}. {outcome}", "auth_mode")])
        if (running := running_versions(diff)) and not diff.starts_new_epoch:
            # A head whose setup is still to run has to end up with the Ray of its workers.
            others = (each for each in found.values() if each.ray != running.ray)
            coming = found.get(head) or next(others, None)
            check_resumable(version_change(running, coming), stopped=False)


async def explain_failed_start(context: ApplyContext, name: str) -> None:
    node, head = context.node(name), context.head
    if head.versions and not node.spec.settings.start_commands:
        versions = await ask_versions(context.provider, node, "installed")
        found = {head.spec.name: head.versions, name: versions or head.versions}
        _check_alike(context, found, f"So {name} could not join.")


async def has_own_folder(context: ApplyContext, name: str) -> bool:
    """Whether a worker's Ray is new enough to be known to honour its `--temp-dir`."""
    versions = await ask_versions(context.provider, context.node(name), "installed")
    return versions is None or release_of(versions.ray) >= (2, 61)


def _are_alike(context: ApplyContext, found: Mapping[str, Versions]) -> bool:
    in_order = {name: found[name] for name in context.diff.selection.wanted if name in found}
    return all(each.ok for each in compare_versions(context.snapshot.specs, in_order))


def _check_alike(context: ApplyContext, found: Mapping[str, Versions], outcome: str) -> None:
    if _are_alike(context, found):
        return
    names = [name for name in context.diff.selection.wanted if name in found]
    seen: collections.Counter[Versions] = collections.Counter()
    rows = [("node", "Ray", "Python")]
    for name in names:
        seen[found[name]] += 1
        if seen[found[name]] <= 20:
            rows.append((name, found[name].ray, found[name].python))
    width = max(len(row[0]) for row in rows)
    table = "".join(f"\n  {node:<{width}}  {ray:<10}  {python}" for node, ray, python in rows)
    raise VersionMismatchError(f"all nodes need the same Ray and Python versions. {outcome}{table}")
