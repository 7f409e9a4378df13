"""Waiting, between the batches of a rollout, until the cluster's services are back."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from raycluster_sdk.concurrency import Ticks
from raycluster_sdk.errors import CommandError, DeadlineError, UnreachableError
from raycluster_sdk.model.plan import Health
from raycluster_sdk.model.ray_api import Deployment, Work
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.perform import perform

_MOST_NAMED = 5


class HealthGate:
    """Knows how many replicas Ray Serve ran before a batch, and waits for as many after it."""

    def __init__(self, context: ApplyContext) -> None:
        self._context = context
        self._before: Sequence[Deployment] = ()
        self._serves = False

    def note(self, work: Sequence[Work]) -> None:
        """Take what runs now as the state to come back to."""
        deployments = _deployments(work)
        self._serves = deployments != ()
        if deployments is not None:
            self._before = deployments

    @property
    def is_loading(self) -> bool:
        """Whether a replica was still on its way at the last `note`."""
        return any(each.starting and each.running < each.target for each in self._before)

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
        had = {(each.application, each.name): each.running for each in self._before}
        short = [
            f"{each.application}/{each.name} runs {each.running} of {each.target} replicas"
            for each in now
            if each.running < each.target
            if each.starting
            or (
                health is Health.RESTORED
                and each.running < had.get((each.application, each.name), 0)
            )
        ]
        return f"Serve's {', '.join(short[:_MOST_NAMED])}" if short else ""

    async def _hook_problem(self, commands: Sequence[str]) -> str:
        context = self._context
        try:
            for command in commands:
                await perform(context, context.head.spec.name, Step.HEALTH_CHECK, command=command)
        except (CommandError, UnreachableError) as error:
            return str(error)
        return ""


def _deployments(work: Sequence[Work]) -> tuple[Deployment, ...] | None:
    """None if Serve runs, but did not tell."""
    return next((each.deployments for each in work if each.deployments != ()), ())
