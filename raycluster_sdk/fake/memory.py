"""The fake's model of a node's memory, and of what Ray's log folders say of jobs."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

import attrs

from raycluster_sdk.fake.node import FakeNode
from raycluster_sdk.fake.ray import HEAD_DIED
from raycluster_sdk.model.kept_jobs import LOG_BYTES, LogFile, Traces
from raycluster_sdk.model.memory import LASTING, MOST_LINES, SUPERVISED, Writes
from raycluster_sdk.model.ray_api import JobStatus


def recall(model: FakeNode, names: Collection[str]) -> dict[str, bytes]:
    supervised = "".join(f"{json.dumps(each)}\n" for each in model.supervisor_events).encode()
    files = {**model.memory, **model.lasting}
    files |= {SUPERVISED: supervised} if supervised else {}
    return {name: files[name] for name in names if name in files}


def remember(model: FakeNode, writes: Writes) -> None:
    def folder(name: str) -> dict[str, bytes]:
        return model.lasting if name.startswith(LASTING) else model.memory

    for name, content in writes.replace.items():
        if content is None:
            folder(name).pop(name, None)
        else:
            folder(name)[name] = content
    for name, content in writes.append.items():
        lines = (folder(name).get(name, b"") + content).splitlines(keepends=True)
        folder(name)[name] = b"".join(lines[-MOST_LINES:])


def job_traces(model: FakeNode, only: str, *, earlier: bool) -> Traces:
    jobs, logs = [], []
    for number, ray in enumerate(model.sessions[: -1 if earlier else None]):
        ray.settle()
        for job in (each for name, each in ray.submitted.items() if only in ("", name)):
            info, size = job.info, len(job.outcome.stdout.encode())
            # A Ray that dies writes nothing more.
            cut = info.message == HEAD_DIED
            jobs.append(attrs.evolve(info, status=JobStatus.RUNNING) if cut else info)
            logs.append(LogFile(job=info.id, path=str(number), size=size, written=info.started))
    return Traces(jobs, logs)


def job_logs(model: FakeNode, logs: Sequence[LogFile]) -> list[bytes | None]:
    jobs = (model.sessions[int(each.path)].submitted.get(each.job) for each in logs)
    return [job.outcome.stdout.encode()[-LOG_BYTES:] if job else None for job in jobs]
