"""A submitted job."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from raycluster_sdk.concurrency import Ticks, deadline
from raycluster_sdk.display.text import job_text
from raycluster_sdk.errors import (
    DeadlineError,
    JobError,
    NotRunningError,
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.ray_api import JobInfo, JobStatus, RayApi
from raycluster_sdk.model.secrets import Redactor

if TYPE_CHECKING:
    from raycluster_sdk.cluster.access import Access

T = TypeVar("T")

# The metadata key for the digest of what was submitted.
PAYLOAD_KEY = "raycluster.payload"
# How long a call rides out a dropped link or a restarting head.
_PATIENCE_S = 60
_STOP_TIMEOUT_S = 60


@attrs.frozen
class JobResult:
    """`exit_code` is None if the entrypoint never ran or was stopped. `run_job` fills `logs`."""

    status: JobStatus
    exit_code: int | None
    id: str = attrs.field(default="", kw_only=True)
    message: str = attrs.field(default="", kw_only=True)
    logs: str | None = attrs.field(default=None, kw_only=True, repr=False)
    # Why `run_job` could not take its cluster down in full.
    cleanup_error: RayClusterError | None = attrs.field(default=None, kw_only=True)

    @property
    def ok(self) -> bool:
        return self.status is JobStatus.SUCCEEDED


async def persistently(access: Access, call: Callable[[RayApi], Awaitable[T]]) -> T:
    """Make a call that is safe to repeat, finding the head anew after each failure."""
    give_up = None
    while True:
        try:
            return await call(await access.api())
        except (UnreachableError, NotRunningError) as error:
            access.forget()
            give_up = give_up or time.monotonic() + _PATIENCE_S
            if (
                not access.has_reached_ray
                or time.monotonic() > give_up
                or (isinstance(error, NotRunningError) and not await _will_resume(access))
            ):
                raise
        await asyncio.sleep(0.5)


async def _will_resume(access: Access) -> bool:
    record = (await access.node(HEAD)).state.record
    return bool(record and record.gcs_epoch and record.pending and "persist_head" in record.fields)


class Job:
    """From `Cluster.submit`, `job` or `jobs`. It uses that cluster's connections."""

    def __init__(self, access: Access, info: JobInfo, redact: Redactor) -> None:
        self._access = access
        self._info = info
        self._redact = redact

    @property
    def id(self) -> str:
        return self._info.id

    @property
    def entrypoint(self) -> str:
        return self._info.entrypoint

    @property
    def metadata(self) -> Mapping[str, str]:
        return {key: text for key, text in self._info.metadata.items() if key != PAYLOAD_KEY}

    async def status(self) -> JobStatus:
        info = await persistently(self._access, lambda api: api.job(self.id))
        if info is None:
            raise JobError(f"Ray no longer knows the job {self.id}; was the head restarted?")
        self._info = info
        return info.status

    async def wait(self, timeout: float | None = None) -> JobResult:
        """Wait until the job has ended, however it ends. At `timeout` it keeps running."""

        def too_slow() -> DeadlineError:
            return DeadlineError(f"the job {self.id} is {self._info.status} after {timeout:g} s")

        async with deadline(timeout, too_slow):
            async for _ in Ticks(0.05, 0.5):
                if self._info.status.is_terminal or (await self.status()).is_terminal:
                    break
        info = self._shown()
        code = 0 if info.status is JobStatus.SUCCEEDED else info.exit_code
        return JobResult(info.status, code, id=info.id, message=info.message)

    async def logs(self) -> str:
        return await persistently(self._access, lambda api: api.logs(self.id))

    async def follow(self) -> AsyncGenerator[str, None]:
        """Each line of the log once, with its line end, from the start until the job has ended."""
        partial = ""
        async with contextlib.aclosing(self._growth()) as pieces:
            async for piece in pieces:
                *lines, partial = (partial + piece).split("\n")
                for line in lines:
                    yield line + "\n"
        if partial:
            yield partial

    async def stop(self) -> JobResult:
        """Stop the job, and wait until it has ended."""
        if not (await self.status()).is_terminal:
            await persistently(self._access, lambda api: api.stop(self.id))
        return await self.wait(_STOP_TIMEOUT_S)

    async def _growth(self) -> AsyncGenerator[str, None]:
        """Ray's stream replays from the start, and may close for any reason."""
        given = 0
        async for _ in Ticks(0.2, 2):
            if (await self.status()).is_terminal:
                break
            seen = 0
            with contextlib.suppress(UnreachableError, NotRunningError):
                api = await self._access.api()
                async with contextlib.aclosing(api.tail(self.id)) as pieces:
                    async for piece in pieces:
                        seen += len(piece)
                        if seen > given:
                            new, given = piece[given - seen :], seen
                            yield new
        yield (await self.logs())[given:]

    def _shown(self) -> JobInfo:
        info, redact = self._info, self._redact
        return attrs.evolve(
            info,
            entrypoint=redact(info.entrypoint),
            message=redact(info.message),
            metadata={key: redact(text) for key, text in self.metadata.items()},
        )

    def __repr__(self) -> str:
        return f"<Job {self.id}, last seen {self._info.status}>"

    def __str__(self) -> str:
        return job_text(self._shown())

    def _repr_html_(self) -> str:
        from raycluster_sdk.display.html import job_html

        return job_html(self._shown())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
