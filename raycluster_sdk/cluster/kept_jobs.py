"""Finding the jobs that Ray no longer knows, and the logs that it no longer has."""

from __future__ import annotations

import asyncio
import contextlib
import gzip
import io
import zlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from raycluster_sdk.concurrency import gather
from raycluster_sdk.errors import JobError
from raycluster_sdk.model.kept_jobs import ALL_LOG_BYTES, KeptJob, merge_jobs
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.ray_api import JobInfo
from raycluster_sdk.model.state import Node
from raycluster_sdk.updater.memory.jobs import JobKeeper, kept_jobs, own_nodes
from raycluster_sdk.updater.memory.keepers import login_node, recall

if TYPE_CHECKING:
    from raycluster_sdk.cluster.handle import ClusterHandle


class KeptJobs:
    """Beside the kept ones, there are those of a head that was started again by no client."""

    def __init__(self, handle: ClusterHandle) -> None:
        self._handle = handle

    async def all(self) -> list[JobInfo]:
        """Oldest first."""
        return [self._info(each) for each in (await self._look("")).values() if each.status]

    async def find(self, job_id: str, *, finished: bool = False) -> JobInfo | None:
        """With `finished`, not one that its head has cut short."""
        valid = isinstance(job_id, str) and job_id.isprintable() and job_id
        job = (await self._look(job_id)).get(job_id) if valid else None
        usable = job and job.status and not (finished and job.interrupted)
        return self._info(job) if job and usable else None

    async def log(self, job_id: str) -> str | None:
        provider, shelf = self._handle.provider, await self._shelf()
        name = KeptJob(id=job_id, started=0).log_name
        packed = (await recall(provider, shelf, [name])).get(name)
        if packed is None:
            keeper = await self._ask_all(job_id)
            await keeper.fetch_logs(None)
            packed = keeper.logs.get(job_id)
        return await asyncio.to_thread(_text, packed) if packed else None

    async def _shelf(self) -> Node:
        return login_node(await self._handle.layout()) or await self._handle.node(HEAD)

    async def _look(self, job_id: str) -> dict[str, KeptJob]:
        handle = self._handle
        keeper, head = JobKeeper(handle.provider), await handle.node(HEAD)
        found: list[Any] = await gather(
            kept_jobs(handle.provider, await self._shelf()),
            keeper.look([head], ends=True, job=job_id, earlier=True),
        )
        stored: dict[str, KeptJob] = found[0]
        jobs = merge_jobs(stored.values(), keeper.jobs.values())
        if any(each.interrupted and each != stored.get(each.id) for each in jobs.values()):
            # Only the node that ran a job's driver has seen its end.
            jobs = merge_jobs(jobs.values(), (await self._ask_all(job_id)).jobs.values())
        return jobs

    async def _ask_all(self, job_id: str) -> JobKeeper:
        keeper, nodes = JobKeeper(self._handle.provider), own_nodes(await self._handle.snapshot())
        await keeper.look(nodes, ends=True, job=job_id, earlier=True)
        return keeper

    def _info(self, job: KeptJob) -> JobInfo:
        async def read_log(lines: int | None) -> AsyncGenerator[str, None]:
            text = await self.log(job.id)
            if text is None:
                raise JobError(
                    f"the log of the job {job.id} was not kept: it went with its node, or is older"
                    f" than the last {ALL_LOG_BYTES // 2**20} MiB of logs"
                )
            yield text

        assert job.status is not None
        return JobInfo(
            id=job.id,
            entrypoint=job.entrypoint,
            status=job.status,
            message=job.message,
            exit_code=job.exit_code,
            metadata=job.metadata,
            started=job.started,
            read_log=read_log,
        )


def _text(packed: bytes) -> str | None:
    """With the line ends that Ray's own log would have."""
    with contextlib.suppress(OSError, EOFError, zlib.error):
        return io.TextIOWrapper(io.BytesIO(gzip.decompress(packed)), "utf-8", "replace").read()
    return None
