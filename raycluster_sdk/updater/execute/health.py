"""Waiting, between the batches of a rollout, until the cluster's services are back."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection, Mapping, Sequence

import attrs

from raycluster_sdk.concurrency import Ticks, for_each
from raycluster_sdk.errors import (
    CommandError,
    DeadlineError,
    RayClusterError,
    UnreachableError,
    some,
)
from raycluster_sdk.model.plan import Health
from raycluster_sdk.model.ray_api import Deployment, Work
from raycluster_sdk.node.steps import HealthCheck
from raycluster_sdk.updater.decide.intent import Rollback
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.perform import perform

_MOST_NAMED = 5


class HealthGate:
    """Knows how many replicas Ray Serve ran before a batch, and waits for as many after it."""

    def __init__(self, context: ApplyContext) -> None:
        self._context = context
        self._before: Sequence[Deployment] = ()
        # The replicas to come back to, by application and deployment.
        self._had: dict[str, int] = {}
        self._serves = False

    def note(self, work: Sequence[Work]) -> None:
        """Take what runs now as the state to come back to."""
        deployments = _deployments(work)
        self._serves = deployments != ()
        if deployments is not None:
            self._before = deployments
            self._had = {_key(each): each.running for each in deployments}

    @property
    def is_loading(self) -> bool:
        """Whether a replica was still on its way at the last `note`."""
        return any(each.starting and each.running < each.target for each in self._before)

    async def pass_batch(self, health: Health, names: Sequence[str]) -> None:
        """Wait after a batch. Until that succeeds, its records hold back any later rollout too."""
        context = self._context
        records = {name: record for name in names if (record := context.states[name].record)}
        for record in records.values():
            for key, count in (record.awaited_replicas or {}).items():
                self._had[key] = max(count, self._had.get(key, 0))
        # The hook may not pass until every node is back, and a rollback has to reach them all.
        with_hook = not isinstance(context.diff.intent, Rollback)
        has_hook = with_hook and context.snapshot.layout.config.hooks.health_check
        if self._serves or has_hook:
            if health is Health.RESTORED:
                await self._mark(records, dict(self._had))
            await self.wait(health, with_hook=with_hook)
        await self._mark(records, None)

    async def _mark(self, names: Collection[str], replicas: Mapping[str, int] | None) -> None:
        async def save(name: str) -> None:
            record = self._context.states[name].record
            if record and record.awaited_replicas != replicas:
                marked = attrs.evolve(record, awaited_replicas=replicas)
                # The next plan finds a node that has gone, and its health is the question anyway.
                with contextlib.suppress(RayClusterError):
                    await self._context.records.save(name, marked)

        await for_each(names, save)

    async def wait(self, health: Health, *, with_hook: bool) -> None:
        """Raise `DeadlineError`, with what is wrong, after `health_timeout_s`."""
        context = self._context
        hook = context.snapshot.layout.config.hooks.health_check if with_hook else ()
        head, seconds = context.head.spec.name, context.limits.health_timeout_s
        problem = told = ""
        try:
            async with asyncio.timeout(seconds):
                async for _ in Ticks(0.3, 3):
                    problem = await self._serve_problem(health) or await self._hook_problem(hook)
                    if not problem:
                        return
                    if (line := problem.partition("\n")[0]) != told:
                        told = line
                        context.notice(head, f"waiting for health: {line}")
        except TimeoutError:
            problem = problem or "the check gave no answer"
        raise DeadlineError(
            context.redact(f"not healthy within health_timeout_s ({seconds:g} s): {problem}")
        )

    async def _serve_problem(self, health: Health) -> str:
        try:
            api = await self._context.api() if self._serves else None
            now = _deployments(await api.work()) if api else ()
        except UnreachableError as error:
            return str(error)
        if now is None:
            return "Serve's controller does not answer"
        had = self._had if health is Health.RESTORED else {}
        short = [
            f"{_key(each)} runs {each.running} of {each.target} replicas"
            for each in now
            if each.running < each.target
            if each.starting or each.running < had.get(_key(each), 0)
        ]
        return f"Serve's {some(short, _MOST_NAMED)}" if short else ""

    async def _hook_problem(self, commands: Sequence[str]) -> str:
        context = self._context
        try:
            for command in commands:
                await perform(context, context.head.spec.name, HealthCheck(command))
        except (CommandError, UnreachableError) as error:
            return str(error)
        return ""


def _key(deployment: Deployment) -> str:
    return f"{deployment.application}/{deployment.name}"


def _deployments(work: Sequence[Work]) -> tuple[Deployment, ...] | None:
    """None if Serve runs, but did not tell."""
    return next((each.deployments for each in work if each.deployments != ()), ())
