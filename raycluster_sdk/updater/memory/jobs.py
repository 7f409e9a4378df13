"""Keeping the results and the logs of jobs, which Ray loses with its head or with their nodes."""

from __future__ import annotations

import asyncio
import contextlib
import gzip
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from raycluster_sdk.concurrency import for_each, gather
from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.model.kept_jobs import KeptJob, LogFile, decode_jobs, encode_jobs, merge_jobs
from raycluster_sdk.model.memory import JOBS, Writes
from raycluster_sdk.model.ray_api import JobInfo, JobStatus
from raycluster_sdk.model.secrets import Redactor, secret_values
from raycluster_sdk.model.state import Node
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.memory.keepers import login_node, recall
from raycluster_sdk.updater.observe.ray import api_of

# A head may be stopped because it hangs. Its log folders tell the same.
_RAYS_ANSWER_S = 10
_STUB = re.compile(rb"(?:[^\n]*\tINFO job_manager\.py:\d+ -- [^\n]*\n)*")
# A worker's log is written after the head's stub, but their clocks may differ.
_SKEW_MS = 60_000


async def keep_jobs(provider: Provider, snapshot: Snapshot) -> None:
    """Keep the jobs of a head that is about to stop for good, with the logs on all its nodes."""
    shelf = login_node(snapshot.layout) or snapshot.node(snapshot.layout.head)
    keeper = JobKeeper(provider)
    await keeper.look(own_nodes(snapshot), snapshot.gcs_node, ends=True)
    await keeper.fetch_logs(shelf)
    await keeper.store(shelf)


def own_nodes(snapshot: Snapshot) -> list[Node]:
    names = (x for x, state in snapshot.states.items() if state.logs and not snapshot.is_foreign(x))
    return list(map(snapshot.node, names))


async def kept_jobs(provider: Provider, shelf: Node) -> dict[str, KeptJob]:
    data = (await recall(provider, shelf, [JOBS])).get(JOBS)
    return await asyncio.to_thread(decode_jobs, data) if data else {}


class JobKeeper:
    """Holds what it has found until a `shelf`, which is the node that keeps jobs, can take it."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self.jobs: dict[str, KeptJob] = {}
        # Packed, by the job's id.
        self.logs: dict[str, bytes] = {}
        self._unread: dict[str, tuple[Node, LogFile]] = {}

    @property
    def has_found(self) -> bool:
        return bool(self.jobs or self._unread)

    async def look(
        self,
        nodes: Sequence[Node],
        head: Node | None = None,
        *,
        ends: bool,
        job: str = "",
        earlier: bool = False,
        doomed: Collection[str] = (),
    ) -> None:
        """Ask the nodes, and the `head`'s Ray. If that `ends`, so do the jobs that still run.

        The `doomed` jobs ran when that was decided, and may have failed with their workers since.
        """
        traced: list[JobInfo] = []
        listed: list[JobInfo] = []
        exited: list[KeptJob] = []

        async def visit(node: Node) -> None:
            # What a node cannot show has gone with it.
            with contextlib.suppress(RayClusterError):
                traces = await self._provider.driver(node).job_traces(job, earlier=earlier)
                traced.extend(traces.jobs)
                for log in traces.logs:
                    if not node.spec.is_head and log.job in traces.exit_codes:
                        code = traces.exit_codes[log.job]
                        exited.append(KeptJob(id=log.job, started=log.written, exit_code=code))
                    known = self._unread.get(log.job, (node, log))
                    self._unread[log.job] = max((node, log), known, key=_lateness)

        async def ask_ray() -> None:
            with contextlib.suppress(RayClusterError, TimeoutError):
                async with asyncio.timeout(_RAYS_ANSWER_S):
                    if api := await api_of(self._provider, head):
                        listed.extend(await api.jobs())

        await gather(for_each(nodes, visit), ask_ray())
        if found := [x for x in (*traced, *listed) if ends or x.status.is_terminal]:
            self.jobs = await asyncio.to_thread(merge_jobs, self.jobs.values(), map(_kept, found))
        if exited:
            self.jobs = merge_jobs(self.jobs.values(), exited)
        running = (each.id for each in listed if not each.status.is_terminal)
        for name in self.jobs.keys() & {*doomed, *running} if ends else ():
            if self.jobs[name].status is JobStatus.FAILED:
                self.jobs[name] = attrs.evolve(self.jobs[name], interrupted=True, doomed=True)

    async def fetch_logs(self, shelf: Node | None) -> None:
        """Read the logs that `look` has found, as far as there is room and the shelf lacks them."""
        unread, self._unread, stored = self._unread, {}, {}
        if not unread:
            return
        with contextlib.suppress(RayClusterError):
            stored = await kept_jobs(self._provider, shelf) if shelf else {}
        known = merge_jobs(stored.values(), self.jobs.values())
        new = {
            job: KeptJob(id=job, started=log.written, log_size=log.size)
            for job, (_, log) in unread.items()
            if job not in known or known[job].log_size != log.size
        }
        by_node: dict[str, list[LogFile]] = {}
        for job in merge_jobs(known.values(), new.values()).values():
            if job.id in new and job.log_size is not None:
                node, log = unread[job.id]
                by_node.setdefault(node.name, []).append(log)

        read: list[KeptJob] = []

        async def fetch(logs: list[LogFile]) -> None:
            with contextlib.suppress(RayClusterError):
                ends = await self._provider.driver(unread[logs[0].job][0]).job_logs(logs)
                for log, end in zip(logs, ends, strict=True):
                    is_stub = end is not None and len(end) < 4096 and bool(_STUB.fullmatch(end))
                    has_better = is_stub and log.job in known and known[log.job].log_size
                    if end is not None and not has_better:
                        self.logs[log.job] = await asyncio.to_thread(_packed, end, log.size)
                        read.append(attrs.evolve(new[log.job], log_is_stub=is_stub))

        await for_each(list(by_node.values()), fetch)
        self.jobs = merge_jobs(self.jobs.values(), read)

    async def take_over(self, shelf: Node) -> None:
        """Read all that a shelf has, before its node goes."""
        stored = await kept_jobs(self._provider, shelf)
        names = {each.log_name: each.id for each in stored.values() if each.log_size is not None}
        logs = await recall(self._provider, shelf, names) if names else {}
        self.jobs = merge_jobs(stored.values(), self.jobs.values())
        self.logs = {names[name]: data for name, data in logs.items()} | self.logs

    async def store(self, shelf: Node) -> None:
        if not self.jobs:
            return
        stored = await kept_jobs(self._provider, shelf)
        jobs = merge_jobs(stored.values(), self.jobs.values())
        if jobs != stored or self.logs:
            with_logs = {job.id: job.log_name for job in jobs.values() if job.log_size is not None}
            ours = {x.id for x in self.jobs.values() if jobs.get(x.id, x).log_size == x.log_size}
            fresh = with_logs.keys() & self.logs.keys() & ours
            # The list never names a log that is not there.
            files: Mapping[str, bytes | None] = {
                **{with_logs[job]: self.logs[job] for job in fresh},
                JOBS: await asyncio.to_thread(encode_jobs, jobs.values()),
                **dict.fromkeys(_log_names(stored.values()) - set(with_logs.values())),
            }
            await self._provider.driver(shelf).remember(Writes(files))
        self.jobs, self.logs = {}, {}


def _lateness(found: tuple[Node, LogFile]) -> int:
    node, log = found
    return log.written + _SKEW_MS * (not node.spec.is_head)


def _kept(info: JobInfo) -> KeptJob:
    """Its variables are not kept, so no later reader could hide their values."""
    if secrets := secret_values(info.env):
        redact = Redactor(secrets)
        info = attrs.evolve(info, message=redact(info.message), entrypoint=redact(info.entrypoint))
    return KeptJob.of(info)


def _log_names(jobs: Iterable[KeptJob]) -> set[str]:
    return {each.log_name for each in jobs if each.log_size is not None}


def _packed(end: bytes, size: int) -> bytes:
    if size > len(end):
        end = end.partition(b"\n")[2] or end
        end = f"[the first {size - len(end):,} bytes of this log were not kept]\n".encode() + end
    return gzip.compress(end, 1)
