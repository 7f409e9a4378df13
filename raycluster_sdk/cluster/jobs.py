"""A submitted job."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import attrs

from raycluster_sdk.concurrency import Ticks, cancel, check_timeout, deadline, gather
from raycluster_sdk.display.text import job_text
from raycluster_sdk.errors import (
    DeadlineError,
    JobError,
    NotRunningError,
    RayApiError,
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.interrupts import Quietly, interruptible
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.lease import SourceDownError
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.ray_api import JobInfo, JobStatus, RayApi
from raycluster_sdk.model.secrets import Redactor, secret_values

if TYPE_CHECKING:
    from raycluster_sdk.cluster.handle import ClusterHandle

T = TypeVar("T")

# The metadata key for the digest of what was submitted.
PAYLOAD_KEY = "raycluster.payload"
# Ray expands `$NAME` in a job's variables, and then drops each `${NAME}` that is not set.
LITERAL_DOLLAR = "$${RAYCLUSTER_NOT_SET}"
# How long a call rides out a dropped link or a restarting head.
_PATIENCE_S = 60
_STOP_TIMEOUT_S = 60
_ADVICE_S, _ADVICE_LINES = 5, 500
# Ray takes a 32-bit number.
_MOST_LINES = 2**31 - 1
# For more jobs than this it is cheaper to list them all, ended ones included.
_ASKED_ONE_BY_ONE = 3


@attrs.frozen
class JobResult:
    """How a job ended.

    Attributes:
        status: `SUCCEEDED`, `FAILED` or `STOPPED`.
        exit_code: The entrypoint's exit status, or None if it never ran or was stopped.
        id: The job's id.
        message: Ray's account of the end, with secrets hidden. After a failure it quotes the
            last lines of the log.
        logs: From `run_job`, all that the job printed. None otherwise, or if the log was lost.
        cleanup_error: From `run_job`, why it could not take its cluster down in full.
        kept: From `run_job`, the files and volumes that it kept, such as the job's results.
    """

    status: JobStatus
    exit_code: int | None
    id: str = attrs.field(default="", kw_only=True)
    message: str = attrs.field(default="", kw_only=True)
    logs: str | None = attrs.field(default=None, kw_only=True, repr=False)
    cleanup_error: RayClusterError | None = attrs.field(default=None, kw_only=True)
    kept: tuple[Kept, ...] = attrs.field(default=(), kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether the job succeeded."""
        return self.status is JobStatus.SUCCEEDED


def new_job_id() -> str:
    return f"job-{secrets.token_hex(8)}"


class _Patience:
    """Decides, after each failure of a call, whether to try it again."""

    def __init__(self, handle: ClusterHandle) -> None:
        self._handle = handle
        self._give_up: float | None = None
        self._was_refused = False

    async def ride_out(self, error: UnreachableError | NotRunningError) -> None:
        """Return when it is time for the next try, or raise the error."""
        handle = self._handle
        handle.forget()
        self._give_up = self._give_up or time.monotonic() + _PATIENCE_S
        refused = isinstance(error, RayApiError)
        # One more try, since the head that we remembered may have had an older token.
        refused_again, self._was_refused = refused and self._was_refused, refused
        if (
            not handle.has_reached_ray
            or time.monotonic() > self._give_up
            or ((refused_again or isinstance(error, NotRunningError)) and not await self._resumes())
        ):
            raise error
        await asyncio.sleep(0.5)

    async def _resumes(self) -> bool:
        """Whether the head is in the middle of a restart that keeps Ray's state."""
        record = (await self._handle.node(HEAD)).state.record
        return bool(record and record.gcs_epoch and record.pending)


async def persistently(handle: ClusterHandle, call: Callable[[RayApi], Awaitable[T]]) -> T:
    """Make a call that is safe to repeat, finding the head anew after each failure."""
    patience = _Patience(handle)
    while True:
        try:
            return await call(await handle.api())
        except (UnreachableError, NotRunningError) as error:
            await patience.ride_out(error)


@interruptible
class Job:
    """A job on a cluster, from `Cluster.submit`, `Cluster.job` or `Cluster.jobs`.

    It uses that `Cluster`'s connections. Each method rides out a lost connection for up to 60 s
    and then raises `UnreachableError`. It raises `RayApiError` if the dashboard refuses the token
    or keeps failing, and `NotRunningError` if the cluster is down.
    """

    def __init__(self, handle: ClusterHandle, info: JobInfo, redact: Redactor) -> None:
        self._handle = handle
        self._info = info
        values = secret_values(info.env)
        self._redact = redact.plus(*values, *(text.replace(LITERAL_DOLLAR, "$") for text in values))

    @property
    def id(self) -> str:
        """The id under which the job was submitted."""
        return self._info.id

    @property
    def entrypoint(self) -> str:
        """The shell command that the job runs."""
        return self._info.entrypoint

    @property
    def metadata(self) -> Mapping[str, str]:
        """The metadata that was submitted with the job."""
        return {key: text for key, text in self._info.metadata.items() if key != PAYLOAD_KEY}

    async def status(self) -> JobStatus:
        """Ask Ray how the job is doing.

        Returns:
            `PENDING`, `RUNNING`, `SUCCEEDED`, `FAILED` or `STOPPED`.

        Raises:
            JobError: Ray no longer knows the job, and the cluster has not kept it.
        """
        return (await persistently(self._handle, self._refresh)).status

    async def wait(self, timeout: float | None = None) -> JobResult:
        """Wait until the job has ended, however it ends. It outlasts Slurm's controller.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Returns:
            How it ended. A job that failed is a result, not an error.

        Raises:
            DeadlineError: The time ran out. The job keeps running.
            JobError: Ray no longer knows the job.
        """
        check_timeout(timeout)

        def too_slow() -> DeadlineError:
            return DeadlineError(f"the job {self.id} is {self._info.status} after {timeout:g} s")

        async with deadline(timeout, too_slow):
            if not self._info.status.is_terminal:
                await _Poll.wait_for(self)
        info = self._shown()
        code = 0 if info.status is JobStatus.SUCCEEDED else info.exit_code
        message = info.message + await self._storage_advice()
        return JobResult(info.status, code, id=info.id, message=message)

    async def logs(self, tail: int | None = None) -> str:
        """Read what the job has printed so far, on both streams.

        Args:
            tail: Read only this many lines from the end.

        Returns:
            The text, with U+FFFD for bytes that are not UTF-8. Secrets in it are not hidden.

        Raises:
            JobError: The log went with the driver's node, or `tail` is not a count.
        """
        if tail is None:

            async def whole(api: RayApi) -> str:
                return "".join([piece async for piece in self._read(api)])

            return await persistently(self._handle, whole)
        if isinstance(tail, bool) or not isinstance(tail, int) or tail < 0:
            raise JobError(f"tail must be a number of lines, 0 or more, not {tail!r}")
        count = min(tail, _MOST_LINES)

        async def last_lines(api: RayApi) -> str:
            kept: collections.deque[str] = collections.deque(maxlen=count)
            async with contextlib.aclosing(_lines(self._read(api, count))) as lines:
                async for line in lines:
                    kept.append(line)
            return "".join(kept)

        return await persistently(self._handle, last_lines) if count else ""

    def follow(self) -> AsyncGenerator[str, None]:
        """Read the log from its start until the job has ended, without holding it in memory.

        Yields:
            Each line once, with its line end, and with U+FFFD for bytes that are not UTF-8.

        Raises:
            JobError: The log went with the driver's node, or Ray no longer knows the job.
        """
        return _lines(self._growth())

    async def stop(self) -> JobResult:
        """Stop the job, and wait until it has ended. A job that has ended is left as it is.

        Returns:
            How it ended.

        Raises:
            DeadlineError: It was still running after 60 s.
            JobError: Ray refused to stop the job, or no longer knows it.
        """
        if not (await self.status()).is_terminal:
            await persistently(self._handle, lambda api: api.stop(self.id))
        return await self.wait(_STOP_TIMEOUT_S)

    async def _storage_advice(self) -> str:
        """Ray's message quotes ten lines of the log, and Train's traceback is longer."""
        if self._info.status is not JobStatus.FAILED:
            return ""
        said = self._info.message
        with contextlib.suppress(RayClusterError, TimeoutError):
            async with asyncio.timeout(_ADVICE_S):
                said += await self.logs(tail=_ADVICE_LINES)
        if "Unable to set up cluster storage" not in said:
            return ""
        return (
            "\nA node could not reach the run's storage_path. Set shared_storage in the cluster's"
            " config to a folder that all hosts share or to a URI, and pass"
            ' RunConfig(storage_path=os.environ["RAY_SHARED_STORAGE"]).'
        )

    async def _refresh(self, api: RayApi) -> JobInfo:
        info = await api.job(self.id) or await self._handle.kept_jobs.find(self.id)
        if info is None:
            raise _forgotten(self.id)
        self._info = info
        return info

    async def _read(self, api: RayApi, lines: int | None = None) -> AsyncGenerator[str, None]:
        """The log as it is now, or at least its last lines."""
        info, has_text, lost = await self._refresh(api), False, None
        if info.read_log is None:
            yield await api.logs(self.id)
            return
        try:
            async with contextlib.aclosing(info.read_log(lines)) as pieces:
                async for piece in pieces:
                    has_text |= bool(piece)
                    yield piece
        except JobError as error:
            lost = error
        # Ray still knows a job whose node has been removed, or has got a new container.
        is_missing = not has_text and info.status.is_terminal
        if is_missing and (kept := await self._handle.kept_jobs.log(self.id)):
            yield kept
        elif lost:
            raise lost

    async def _growth(self) -> AsyncGenerator[str, None]:
        """Ray's stream replays from the start, and may close for any reason."""
        given, patience = 0, _Patience(self._handle)
        async for _ in Ticks(0.2, 2):
            ended, seen = (await self.status()).is_terminal, 0
            try:
                api = await self._handle.api()
                source = self._read(api) if ended else api.tail(self.id)
                async with contextlib.aclosing(source) as pieces:
                    async for piece in pieces:
                        seen += len(piece)
                        if seen > given:
                            new, given = piece[given - seen :], seen
                            yield new
            except (UnreachableError, NotRunningError) as error:
                # While the job runs, its status tells whether the cluster is still there.
                if ended or isinstance(error, RayApiError):
                    await patience.ride_out(error)
            else:
                if ended:
                    return
                patience = _Patience(self._handle)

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


class _Poll:
    """The one poll for all the jobs that one `Cluster` waits for. It runs while there are any."""

    _running: ClassVar[dict[tuple[ClusterHandle, asyncio.AbstractEventLoop], _Poll]] = {}

    def __init__(self, handle: ClusterHandle) -> None:
        self._handle = handle
        self._waits: dict[asyncio.Future[None], Job] = {}
        self._task = asyncio.create_task(self._run())

    @classmethod
    async def wait_for(cls, job: Job) -> None:
        loop = asyncio.get_running_loop()
        key, ended = (job._handle, loop), loop.create_future()
        if key not in cls._running:
            cls._running[key] = cls(job._handle)
        poll = cls._running[key]
        poll._waits[ended] = job
        try:
            await ended
        finally:
            del poll._waits[ended]
            if not poll._waits:
                del cls._running[key]
                await cancel(poll._task)

    async def _run(self) -> None:
        async for _ in Ticks(0.05, 0.5):
            waits = {ended: job for ended, job in self._waits.items() if not ended.done()}
            try:
                found = await self._ask({job.id for job in waits.values()})
            except SourceDownError:
                # Jobs run on while a scheduler restarts, however long that takes.
                continue
            except Exception as error:
                for ended in waits:
                    if not ended.done():
                        ended.set_exception(error)
                continue
            for ended, job in waits.items():
                if ended.done():
                    continue
                if (info := found.get(job.id)) is None:
                    ended.set_exception(_forgotten(job.id))
                    continue
                job._info = info
                if info.status.is_terminal:
                    ended.set_result(None)

    async def _ask(self, ids: set[str]) -> dict[str, JobInfo]:
        async def ask(api: RayApi) -> dict[str, JobInfo]:
            if len(ids) > _ASKED_ONE_BY_ONE:
                found = {info.id: info for info in await api.jobs()}
            else:
                found = {info.id: info for info in await gather(*map(api.job, ids)) if info}
            if ids - found.keys():
                return {info.id: info for info in await self._handle.kept_jobs.all()} | found
            return found

        return await persistently(self._handle, ask) if ids else {}


def _forgotten(job_id: str) -> JobError:
    return JobError(f"Ray no longer knows the job {job_id}, and the cluster has not kept it")


async def _lines(source: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    begun: list[str] = []
    with Quietly():
        async with contextlib.aclosing(source) as pieces:
            async for piece in pieces:
                *lines, rest = piece.split("\n")
                if lines:
                    lines[0], begun = "".join((*begun, lines[0])), []
                begun.append(rest)
                for line in lines:
                    yield line + "\n"
    if last := "".join(begun):
        yield last
