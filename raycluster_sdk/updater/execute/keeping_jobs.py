"""Keeping what a node knows of jobs, before an apply stops it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.concurrency import deadline
from raycluster_sdk.errors import DeadlineError, RayClusterError
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.intent import Teardown
from raycluster_sdk.updater.memory.jobs import JobKeeper
from raycluster_sdk.updater.memory.keepers import login_node

if TYPE_CHECKING:
    from raycluster_sdk.updater.execute.context import ApplyContext

_PATIENCE_S = 300


class KeepingJobs:
    def __init__(self, context: ApplyContext) -> None:
        self._context = context
        self._head = context.snapshot.layout.head
        self._login = login_node(context.snapshot.layout)
        self._turn = asyncio.Lock()
        # Those that hold what the head could not take yet.
        self._waiting: list[JobKeeper] = []
        self._head_moves = self._login is None and any(
            each.node == self._head and Step.RELEASE in each.steps
            for each in context.diff.plan.actions
        )

    async def before_stop(self, name: str) -> None:
        context, seen = self._context, self._context.snapshot.states[name]
        if isinstance(context.diff.intent, Teardown) or context.snapshot.is_foreign(name):
            return
        node, keeper = context.node(name), JobKeeper(context.provider)
        was_head = bool(seen.head or (seen.record and seen.record.shown("role") == "head"))
        gcs = context.snapshot.gcs_node
        async with self._trying(name):
            ends = was_head and context.diff.starts_new_epoch
            head = gcs if gcs and gcs.name == name else None
            doomed = [each.id for each in context.diff.plan.killed_jobs]
            await keeper.look([node], head, ends=ends, doomed=doomed)
            if keeper.has_found and head is None and not context.diff.starts_new_epoch:
                # Only the head's Ray has the whole result of a job that ran on a worker.
                await keeper.look([], gcs, ends=False)
            hands_on = was_head and not self._login and (self._head_moves or name != self._head)
            if not (hands_on or keeper.has_found):
                return
            async with self._turn:
                self._waiting.append(keeper)
                if hands_on:
                    await keeper.take_over(node)
                await keeper.fetch_logs(self._shelf)
                if not self._head_moves:
                    # The head's container may be away just now.
                    with contextlib.suppress(RayClusterError):
                        await keeper.store(self._shelf)

    async def before_release(self, name: str) -> None:
        """A Slurm job that has ended has left its logs on the login node, until now."""
        context, lease = self._context, self._context.states[name].lease
        if isinstance(context.diff.intent, Teardown) or not (self._login and lease and lease.lost):
            return
        keeper = JobKeeper(context.provider)
        async with self._trying(name):
            there = attrs.evolve(self._login, state=NodeState(logs=lease.saved_logs))
            await keeper.look([there], ends=name == self._head)
            async with self._turn:
                await keeper.fetch_logs(self._login)
                await keeper.store(self._login)

    async def finish(self) -> None:
        async with self._trying(self._head):
            for keeper in self._waiting:
                await keeper.store(self._shelf)

    @property
    def _shelf(self) -> Node:
        return self._login or self._context.node(self._head)

    @contextlib.asynccontextmanager
    async def _trying(self, name: str) -> AsyncIterator[None]:
        try:
            async with deadline(_PATIENCE_S, lambda: DeadlineError(f"it took {_PATIENCE_S} s")):
                yield
        except RayClusterError as error:
            self._context.notice(name, f"the results and logs of jobs could not be kept: {error}")
