"""One job's stay on a cluster that others of its kind may share, and the clean-up after it.

A cluster that `run_job` made lists in its roster the calls that use it. Ray cannot tell of them
before their jobs are submitted, or while their results are read. At those times a call keeps
renewing its entry, which tells it from one that was killed.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import Any, TypeVar

import attrs

from raycluster_sdk.cluster.cluster import Cluster
from raycluster_sdk.cluster.jobs import Job, JobResult
from raycluster_sdk.concurrency import Ticks, cancel, now
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import JobError, NotRunningError, RayClusterError, UnreachableError
from raycluster_sdk.handover import calls
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.record import JobRun, Temporary
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.intent import Converge
from raycluster_sdk.updater.decide.risk import guarding
from raycluster_sdk.updater.observe.ray import name_work
from raycluster_sdk.updater.operations import Operation

T = TypeVar("T")
_RENEW_S = 10
# Longer than a job's methods ride out a lost connection.
_SILENCE_S = 75


class Stay:
    """With `keep`, the cluster stays whoever made it. That may change until the clean-up."""

    def __init__(self, cluster: Cluster, job_id: str, *, keep: bool) -> None:
        self.cluster = cluster
        self.keep = keep
        self.job: Job | None = None
        # Whether the clean-up has taken the cluster down.
        self.took_down = False
        self.kept: tuple[Kept, ...] = ()
        self._handle = cluster._handle
        self._run = JobRun(secrets.token_hex(6), job_id, keep)
        # Whether the roster lists this call.
        self._listed = False
        self._ended = False
        # Whether a submission was cut short, which Ray may have taken.
        self._unanswered = False

    async def up(self) -> None:
        intent = Converge(run=self._run)
        result = await calls.converge(self._changing, None, intent, "run_job", Consent())
        self.kept = tuple(dict.fromkeys((*self.kept, *result.kept)))

    @contextlib.asynccontextmanager
    async def _changing(self, config: ClusterConfig | None) -> AsyncIterator[Operation]:
        async with self._handle.changing(config) as operation:
            try:
                yield operation
            finally:
                self.kept += operation.kept
                temporary = operation.roster and operation.roster.temporary
                self._listed = bool(temporary and self._run in temporary.runs)
            hooks = operation.config.hooks
            if temporary == Temporary((self._run,)) and (hooks.post_start or hooks.on_ready):
                await self._renew_with_work_of_hooks(operation)

    async def submit(self, entrypoint: str | Sequence[str], **arguments: Any) -> Job:
        # A job that has the id already may be someone else's.
        is_free = await self._find_job() is None
        try:
            self.job = await self.cluster.submit(entrypoint, job_id=self._run.job, **arguments)
        except asyncio.CancelledError:
            self._unanswered = is_free
            raise
        return self.job

    async def wait(self, timeout: float | None = None) -> JobResult:
        assert self.job is not None
        result = await self.job.wait(timeout)
        self._ended = True
        return result

    async def with_logs(self, result: JobResult) -> JobResult:
        """The log may have gone with its node; the result then says how the job ended."""
        assert self.job is not None
        try:
            return attrs.evolve(result, logs=await self.job.logs())
        except (JobError, UnreachableError, NotRunningError):
            return result

    async def around(self, work: Coroutine[Any, Any, T]) -> tuple[T, RayClusterError | None]:
        """Clean up however the work ends. Returns its result, and why the clean-up fell short."""
        renewing = asyncio.create_task(self._keep_renewing())
        try:
            result = await work
        except BaseException as error:
            if trouble := await _to_the_end(self._clean_up(renewing)):
                error.add_note(f"Cleaning up failed too: {trouble}")
            raise
        return result, await _to_the_end(self._clean_up(renewing))

    async def _clean_up(self, renewing: asyncio.Task[None]) -> RayClusterError | None:
        trouble = None
        try:
            await self._stop_job()
        except RayClusterError as error:
            trouble = error
        finally:
            await cancel(renewing)
        try:
            others = await self._leave(dead=()) if self._listed else ()
            while others and await self._are_silent(others):
                others = await self._leave(dead=others)
        except RayClusterError as error:
            return error
        return None if self.took_down else trouble

    async def _stop_job(self) -> None:
        """Unless another call waits for the same job."""
        job = self.job or (await self._find_job() if self._unanswered else None)
        if job is None or self._ended:
            return
        runs: Sequence[JobRun] = ()
        # Stopping the job rides out a lost connection, which this look does not.
        with contextlib.suppress(UnreachableError):
            runs = await self._runs() if self._listed else ()
        if not any(each.job == job.id and each.id != self._run.id for each in runs):
            await job.stop()

    async def _leave(self, dead: Sequence[JobRun]) -> Sequence[JobRun]:
        """Return the calls that the cluster stays up for."""
        async with self._handle.changing() as operation:
            try:
                left = await operation.end_run(attrs.evolve(self._run, keep=self.keep), dead)
            finally:
                self.kept += operation.kept
        self.took_down = left is not None and not left.runs
        return left.runs if left else ()

    async def _are_silent(self, others: Sequence[JobRun]) -> bool:
        """False at any sign of life, since the one that gave it will look again as it leaves."""
        give_up = now() + _SILENCE_S
        with contextlib.suppress(NotRunningError, UnreachableError):
            async for _ in Ticks(0.1, 3):
                if set(await self._runs()) != set(others):
                    break
                api = await self._handle.api()
                jobs = [await api.job(each.job) for each in others]
                if any(job and not job.status.is_terminal for job in jobs):
                    break
                if now() >= give_up:
                    return True
        return False

    async def _runs(self) -> Sequence[JobRun]:
        self._handle.forget()
        record = (await self._handle.running_head()).state.record
        return record.roster.temporary.runs if record and record.roster.temporary else ()

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_S)
            if self._listed and (self.job is None or self._ended):
                self._run = attrs.evolve(self._run, renewals=self._run.renewals + 1)
                with contextlib.suppress(RayClusterError):
                    async with self._handle.changing() as operation:
                        await operation.renew_run(self._run)

    async def _renew_with_work_of_hooks(self, operation: Operation) -> None:
        """What runs on a cluster that is new comes from its config, and goes with it."""
        with contextlib.suppress(NotRunningError, UnreachableError):
            listed = await (await self._handle.api()).work()
            work = guarding(name_work(listed, {}, Redactor.of(operation.config)))
            if jobs := [each.job or each.id for each in work]:
                await operation.renew_run(self._run, jobs)

    async def _find_job(self) -> Job | None:
        try:
            return await self.cluster.job(self._run.job)
        except JobError:
            return None


async def _to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """One cancellation waits for the work to finish; a second one cuts it short."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise
