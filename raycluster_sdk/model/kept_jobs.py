"""Jobs that Ray has forgotten or is about to, and the stored form of those."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import attrs

from raycluster_sdk.model.memory import LASTING, decode_line, encode_line
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.ray_api import JobInfo, JobStatus

MOST_JOBS = 1000
# Of one log, from its end, and of all logs.
LOG_BYTES, ALL_LOG_BYTES = 4 * 2**20, 64 * 2**20
_LONGEST_MESSAGE = 4000


@attrs.frozen(kw_only=True)
class LogFile:
    """A job's log on a node. `written` is in milliseconds since 1970."""

    job: str
    path: str
    size: int
    written: int


@attrs.frozen
class Traces:
    """What Ray's log folders on one node say of jobs: each state that they were in, and logs.

    A worker has no states, only the `exit_codes` of the drivers that it ran.
    """

    jobs: Sequence[JobInfo] = ()
    logs: Sequence[LogFile] = ()
    exit_codes: Mapping[str, int] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class KeptJob:
    """A job's result, its log, or both."""

    id: str
    # In milliseconds since 1970.
    started: int
    # None while only its log or its driver's exit code is kept.
    status: JobStatus | None = None
    entrypoint: str = attrs.field(default="", repr=False)
    message: str = ""
    exit_code: int | None = None
    metadata: Mapping[str, str] = attrs.field(factory=dict)
    # It ended with its head, and so did not run to its end.
    interrupted: bool = False
    # It was seen to run when the head was to stop. Ray may blame it for the failure that followed.
    doomed: bool = False
    # That of the whole log; None if none of it is kept.
    log_size: int | None = None
    # The head has a log of Ray's own lines for every job, even if the driver ran on a worker.
    log_is_stub: bool = False

    @classmethod
    def of(cls, info: JobInfo) -> KeptJob:
        """A job that has not ended is taken to have ended with its head."""
        ended = info.status.is_terminal
        return cls(
            id=info.id,
            started=info.started,
            status=info.status if ended else JobStatus.FAILED,
            entrypoint=info.entrypoint,
            message=info.message[-_LONGEST_MESSAGE:]
            if ended
            else f"the job was {info.status} when the head stopped",
            exit_code=info.exit_code if ended else None,
            metadata=info.metadata,
            interrupted=not ended,
        )

    @property
    def log_name(self) -> str:
        return f"{LASTING}job-{digest(self.id)}.gz"

    def merged(self, other: KeptJob) -> KeptJob:
        """The later run of the id, and of one run the better account. `other` has the later log."""
        if self.status and other.status and self.started != other.started:
            return max(self, other, key=lambda each: each.started)
        best = max(other, self, key=KeptJob._credit)
        log = max(other, self, key=lambda each: (each.log_size is not None, not each.log_is_stub))
        for each in (self, other):
            if each.status is None and each.exit_code is not None:
                best = best._ended_with(each.exit_code)
        return attrs.evolve(best, log_size=log.log_size, log_is_stub=log.log_is_stub)

    def _ended_with(self, code: int) -> KeptJob:
        """Its driver has ended on a worker, of which a head that crashed has left no note."""
        if self.status is None:
            return attrs.evolve(self, exit_code=code)
        if self.doomed or not self.interrupted:
            return self
        return attrs.evolve(
            self,
            status=JobStatus.FAILED if code else JobStatus.SUCCEEDED,
            message=f"the entrypoint ended with exit code {code}",
            exit_code=code,
            interrupted=False,
        )

    def _credit(self) -> tuple[bool, ...]:
        succeeded = self.status is JobStatus.SUCCEEDED
        return self.status is not None, succeeded, self.doomed, not self.interrupted


@attrs.frozen
class _Index:
    jobs: tuple[KeptJob, ...]


def merge_jobs(*lists: Iterable[KeptJob]) -> dict[str, KeptJob]:
    """By id and oldest first. The oldest lose their logs, and then go, to stay within bounds."""
    jobs: dict[str, KeptJob] = {}
    for job in (each for some in lists for each in some):
        jobs[job.id] = jobs[job.id].merged(job) if job.id in jobs else job
    newest, room = sorted(jobs.values(), key=lambda each: each.started)[-MOST_JOBS:], ALL_LOG_BYTES
    for index in reversed(range(len(newest))):
        room -= min(newest[index].log_size or 0, LOG_BYTES)
        if room < 0:
            newest[index] = attrs.evolve(newest[index], log_size=None)
    return {each.id: each for each in newest}


def encode_jobs(jobs: Iterable[KeptJob]) -> bytes:
    return encode_line(_Index(tuple(jobs)))


def decode_jobs(data: bytes) -> dict[str, KeptJob]:
    index = decode_line(data, _Index, "the list of kept jobs")
    return {each.id: each for each in index.jobs} if index else {}
