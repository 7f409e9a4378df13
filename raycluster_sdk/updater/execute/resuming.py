"""Bringing a head back to the state that it kept on disk or in Redis.

Whether that state is still usable can show as late as the head's start. `StateLost` is the one way
in which applying leads back to planning, and `Operation` is the one place that catches it.
"""

from __future__ import annotations

import contextlib

from raycluster_sdk.concurrency import Ticks
from raycluster_sdk.errors import JobError
from raycluster_sdk.model.plan import Change
from raycluster_sdk.model.ray_api import JobRequest, RayApi
from raycluster_sdk.model.record import Record
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.diff import STORE_GONE
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.observe.versions import ask_versions, version_change

_SETTLE_S = 20


class StateLost(Exception):
    """The head turns out unable to resume its state, so the plan must be made again."""

    def __init__(self, change: Change, *, head_stopped: bool) -> None:
        super().__init__(f"Ray's state cannot be kept ({change})")
        self.change = change
        self.head_stopped = head_stopped


def check_resumable(obstacle: Change | None, *, stopped: bool = True) -> None:
    if obstacle is not None:
        raise StateLost(obstacle, head_stopped=stopped)


async def before_resuming(context: ApplyContext) -> None:
    """A new container may lack the store, and setup commands may have changed the versions."""
    head = context.head
    node = context.node(head.spec.name)
    if head.spec.settings.persist_head and head.gcs_epoch not in node.state.stores:
        check_resumable(STORE_GONE)
    if head.versions and not head.spec.settings.start_commands:
        installed = await ask_versions(context.provider, node, "installed")
        check_resumable(version_change(head.versions, installed))


async def after_resuming(context: ApplyContext, before: Record) -> None:
    """Only the start shows where the GCS listens now, and whether Redis still had its state."""
    head, api = context.head, await context.api()
    if before.gcs_port not in (None, head.facts.gcs_port):
        check_resumable(Change("gcs port", str(before.gcs_port), str(head.facts.gcs_port)))
    if api is None:
        return
    waiting = {
        state.raylet.node_id
        for name, state in context.states.items()
        if name != head.spec.name and state.raylet and state.record
        if state.record.gcs_epoch == head.gcs_epoch and Step.START not in state.record.pending
    }
    if waiting and not head.spec.settings.persist_head:
        listed = {node.node_id for node in await api.nodes()}
        check_resumable(STORE_GONE if waiting.isdisjoint(listed) else None)
    await _settle_jobs(context, api)


async def _settle_jobs(context: ApplyContext, api: RayApi) -> None:
    """Ray goes on calling its dead jobs running, until somebody submits one."""
    unfinished = [job.id for job in await api.jobs() if not job.status.is_terminal]
    if not unfinished:
        return
    # The id is taken, so nothing runs.
    with contextlib.suppress(JobError):
        await api.submit(JobRequest(id=unfinished[0], entrypoint="true"))
    give_up = context.elapsed() + _SETTLE_S
    async for _ in Ticks(0.2):
        if not await _has_dead_job(api, unfinished) or context.elapsed() > give_up:
            return


async def _has_dead_job(api: RayApi, job_ids: list[str]) -> bool:
    alive = {None, *(node.node_id for node in await api.nodes())}
    return any(each.id in job_ids and each.node not in alive for each in await api.work())
