"""The jobs of both heads of a handover, as those of one cluster."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.model.ray_api import JobInfo, RayApi


@attrs.frozen
class BothHeads:
    """A `RayApi` that finds a job on either head. All else is asked of the live one."""

    live: RayApi
    _other: RayApi

    def __getattr__(self, name: str) -> Any:
        return getattr(self.live, name)

    async def job(self, job_id: str) -> JobInfo | None:
        return await self.live.job(job_id) or await self._other.job(job_id)

    async def jobs(self) -> Sequence[JobInfo]:
        other, live = await gather(self._other.jobs(), self.live.jobs())
        return list({each.id: each for each in (*other, *live)}.values())

    async def logs(self, job_id: str) -> str:
        return await (await self._owner(job_id)).logs(job_id)

    async def tail(self, job_id: str) -> AsyncGenerator[str, None]:
        async with contextlib.aclosing((await self._owner(job_id)).tail(job_id)) as pieces:
            async for piece in pieces:
                yield piece

    async def stop(self, job_id: str) -> None:
        await (await self._owner(job_id)).stop(job_id)

    async def _owner(self, job_id: str) -> RayApi:
        return self.live if await self.live.job(job_id) else self._other


def live_only(api: RayApi) -> RayApi:
    return api.live if isinstance(api, BothHeads) else api
