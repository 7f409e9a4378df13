"""Settling a head that has just come back to its kept state."""

from __future__ import annotations

import contextlib

from raycluster_sdk.concurrency import Ticks
from raycluster_sdk.errors import JobError
from raycluster_sdk.model.plan import Change
from raycluster_sdk.model.ray_api import JobRequest, RayApi
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.versions import StateLost

_SETTLE_S = 20


def check_same_port(before: int | None, now: int | None) -> None:
    """Workers look for the head where they left it, and only the start shows where it is now."""
    if before is not None and before != now:
        raise StateLost(Change("gcs port", str(before), str(now)), head_stopped=True)


async def settle_jobs(context: ApplyContext) -> None:
    """Ray goes on calling its dead jobs running, until somebody submits one."""
    api = await context.api()
    if api is None:
        return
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
