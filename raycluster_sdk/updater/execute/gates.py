"""What an apply makes sure of between its stages. The plan says which gate comes where."""

from __future__ import annotations

from collections.abc import Sequence

from raycluster_sdk.concurrency import for_each
from raycluster_sdk.errors import (
    ConfigError,
    DeadlineError,
    DisruptionError,
    UnreachableError,
    VersionMismatchError,
    some,
)
from raycluster_sdk.model.plan import Gate, Health, Phase, Stage
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.intent import Rollback, concerns
from raycluster_sdk.updater.execute.checks import can_do_without, check_before_start
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.health import HealthGate
from raycluster_sdk.updater.execute.outcome import Outcome
from raycluster_sdk.updater.execute.starting import await_rejoined
from raycluster_sdk.updater.execute.versions import VersionGate
from raycluster_sdk.updater.execute.waiting import WorkInTheWay
from raycluster_sdk.updater.observe.ray import with_work


class Gates:
    def __init__(self, context: ApplyContext, outcome: Outcome) -> None:
        self._context = context
        self._outcome = outcome
        self._head = context.snapshot.layout.head
        self._health = HealthGate(context)
        self._versions = VersionGate(context)

    async def check(self, stage: Stage) -> None:
        try:
            match stage.gate:
                case Gate.HOSTS:
                    await self._check_hosts()
                case Gate.DOOR:
                    head = self._context.node(self._head)
                    await self._context.provider.driver(head).door().check()
                case Gate.VERSIONS if stage.phase is Phase.PREPARE:
                    await self._versions.before_stopping()
                case Gate.VERSIONS:
                    await self._versions.after_trial(self._outcome.set_up())
                case Gate.WORK:
                    await self._check_work()
                case Gate.REPLICAS:
                    await self._let_replicas_load()
                case Gate.JOINED:
                    await self._await_unstarted()
        except (ConfigError, DisruptionError, VersionMismatchError) as error:
            if stage.phase is Phase.PREPARE:
                raise
            # Nodes have changed by now, and an `ApplyError` tells which.
            self._outcome.refuse({self._head: error})

    async def look_for_work(self) -> None:
        """Note what runs before a batch: whether to drain, and what health to come back to."""
        context = self._context
        try:
            runs = context.head.ready.is_set() or context.head.former_runs
            api = await context.api() if runs else None
            work = await api.work() if api else None
        except UnreachableError:
            work = None
        context.busy = work is None or any(not each.internal for each in work)
        context.with_drivers = {each.node for each in work or () if each.driver and each.node}
        context.with_replicas = {each.node for each in work or () if each.application and each.node}
        if work is not None:
            self._health.note(work)

    async def await_health(self, health: Health, batch: Sequence[str]) -> None:
        context = self._context
        try:
            await self._health.pass_batch(health, batch)
        except DeadlineError as error:
            if isinstance(context.diff.intent, Rollback):
                context.notice(self._head, f"the rollback goes on, though the cluster was {error}")
                return
            problem = DeadlineError(
                f"after {some(batch)}, the cluster was {error}\nMend the cause and call again, or"
                " go back to the earlier config."
            )
            self._outcome.refuse(dict.fromkeys(batch, problem))

    async def _check_hosts(self) -> None:
        context, outcome = self._context, self._outcome
        unfit = await check_before_start(context)
        for name, error in unfit.items():
            outcome.fail(name, error)
        if unfit and not can_do_without(context, outcome.failed):
            outcome.refuse({})

    async def _check_work(self) -> None:
        """Work may have come since the plan was made. On workers, the drains look after it."""
        context, outcome = self._context, self._outcome
        diff, consent, head = context.diff, context.diff.consent, outcome.runs.get(self._head)
        stops_head = head is not None and Step.START in head.action.steps
        if diff.snapshot.work is None or not (stops_head or consent.wait_s):
            return
        try:
            now = await with_work(context.provider, diff.snapshot)
        except UnreachableError:
            if consent.force and consent.reviewed is None:
                return
            raise
        outcome.at_risk, killed = diff.at_risk_in(now)
        if consent.wait_s and (work := consent.waits_for(diff.plan, now.work or (), killed)):
            raise WorkInTheWay(diff, work)
        consent.check_killed(killed)

    async def _let_replicas_load(self) -> None:
        await self.look_for_work()
        if self._health.is_loading:
            try:
                await self._health.wait(Health.SETTLED, with_hook=False)
            except DeadlineError as error:
                self._context.notice(self._head, f"going on, though the cluster was {error}")

    async def _await_unstarted(self) -> None:
        """Workers that were left running must find their way back to a head that has resumed."""
        context, outcome = self._context, self._outcome
        if self._head in outcome.failed:
            return
        try:
            api = await context.api()
            alive = {node.node_id for node in await api.nodes()} if api else None
        except UnreachableError as error:
            outcome.fail(self._head, error)
            return

        async def wait(name: str) -> None:
            try:
                await await_rejoined(context, name)
            except Exception as error:
                outcome.fail(name, error)

        missing = [
            name
            for name in context.diff.selection.wanted
            if concerns(context.diff.intent, context.snapshot.layout, name)
            if name not in outcome.failed and alive is not None
            if (raylet := context.states[name].raylet) and raylet.node_id not in alive
        ]
        await for_each(missing, wait)
