"""Submitting a job so that it runs once, however often that is tried."""

from __future__ import annotations

import asyncio
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.cluster.commands import Request, run_on, shell_text
from raycluster_sdk.cluster.handle import ClusterHandle
from raycluster_sdk.cluster.jobs import LITERAL_DOLLAR, PAYLOAD_KEY, Job, new_job_id, persistently
from raycluster_sdk.cluster.runtime_env import Upload, resolve_runtime_env
from raycluster_sdk.concurrency import Ticks, cancel, gather
from raycluster_sdk.config.environment import checked_env
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.variables import values_of
from raycluster_sdk.errors import JobError
from raycluster_sdk.handover.jobs import live_only
from raycluster_sdk.model.names import digest, join_address
from raycluster_sdk.model.ray_api import JobInfo, JobRequest, RayApi
from raycluster_sdk.model.secrets import secret_values

# Ray puts the id into file names and URLs as it is.
_JOB_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:@+=-]{0,127}")


@attrs.frozen(kw_only=True)
class Submission:
    """The arguments of `Cluster.submit`."""

    entrypoint: str | Sequence[str]
    working_dir: str | os.PathLike[str] | None
    excludes: Sequence[str]
    env: Mapping[str, str] | None
    runtime_env: Mapping[str, Any] | None
    job_id: str | None
    metadata: Mapping[str, str] | None
    num_cpus: float | None
    num_gpus: float | None
    memory: int | None
    resources: Mapping[str, float] | None
    submitter: str | None


async def submit(handle: ClusterHandle, given: Submission) -> Job:
    request, packages = await prepare(handle.config, given)
    # Another client may just have handed the cluster over to a new head.
    handle.forget()
    head = await handle.head_with_dashboard()
    env = {**request.runtime_env.get("env_vars", {}), **(given.env or {})}
    redact = handle.redactor(head.head).plus(*secret_values(env))

    async def find_or_upload(api: RayApi) -> JobInfo | None:
        # No earlier head can have an id that was just made up, and that head may be silent.
        asked = [(live_only(api) if given.job_id is None else api).job(request.id)]
        if given.job_id is not None:
            asked.append(handle.kept_jobs.find(request.id, finished=True))
        if info := next(filter(None, await gather(*asked)), None):
            return info
        for package in packages:
            if not await api.has_package(package.name):
                await api.put_package(package.name, await package.content())
        return None

    async def find_or_send(api: RayApi) -> JobInfo:
        if info := await find_or_upload(api):
            return info
        try:
            await api.submit(await _with_addresses(handle, request))
        except JobError as error:
            # Another process may have been quicker.
            refusal = JobError(redact(str(error)))
        else:
            refusal = JobError(f"Ray took the job {request.id}, but does not list it")
        if info := await api.job(request.id):
            return info
        raise refusal

    if given.submitter is None:
        info = await persistently(handle, find_or_send)
    else:
        existing = await persistently(handle, find_or_upload)
        info = existing or await _run_submitter(handle, given, request)
    _check_same(info, request, given)
    return Job(handle, info, redact)


async def prepare(config: ClusterConfig, given: Submission) -> tuple[JobRequest, list[Upload]]:
    """Check the arguments and read the local files. This needs no cluster."""
    job_id = new_job_id() if given.job_id is None else given.job_id
    if not (isinstance(job_id, str) and _JOB_ID.fullmatch(job_id)):
        raise JobError(f"job_id {job_id!r} must be 1 to 128 letters, digits or any of _.:@+=-")
    for name, part in (("metadata", given.metadata), ("resources", given.resources)):
        if not isinstance(part or {}, Mapping):
            raise JobError(f"{name} must be a mapping, not a {type(part).__name__}")
    if not all(isinstance(text, str) for pair in (given.metadata or {}).items() for text in pair):
        raise JobError("metadata takes strings only")
    if given.submitter is not None:
        _check_for_submitter(given)
    runtime_env, packages = await resolve_runtime_env(
        given.runtime_env, given.working_dir, (given.excludes, config.rsync_exclude)
    )
    env = checked_env(given.env, for_job=True)
    if env or "env_vars" in runtime_env:
        literal = {name: text.replace("$", LITERAL_DOLLAR) for name, text in env.items()}
        merged = checked_env(runtime_env.get("env_vars"), for_job=True) | literal
        runtime_env["env_vars"] = checked_env(merged, for_job=True)
    request = JobRequest(
        id=job_id,
        entrypoint=shell_text(given.entrypoint),
        runtime_env=runtime_env,
        metadata=dict(given.metadata or {}),
        num_cpus=_amount("num_cpus", given.num_cpus) or None,
        num_gpus=_amount("num_gpus", given.num_gpus) or None,
        memory=int(_amount("memory", given.memory)) or None,
        resources={name: _amount(name, n) for name, n in (given.resources or {}).items()} or None,
    )
    try:
        # Parts that are not given stay out, so that new arguments change no digest.
        payload = digest({key: part for key, part in attrs.asdict(request).items() if part})
    except TypeError as error:
        raise JobError(f"runtime_env: {error}") from None
    return attrs.evolve(request, metadata={**request.metadata, PAYLOAD_KEY: payload}), packages


def _amount(name: str, value: float | None) -> float:
    """As a float, so that 1 and 1.0 are the same job."""
    if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise JobError(f"{name} must be a number of 0 or more, not {value!r}")
    return float(value or 0)


async def _with_addresses(handle: ClusterHandle, request: JobRequest) -> JobRequest:
    """A job inherits Ray's environment, which lacks what the user's start commands decided."""
    head = await handle.head_with_dashboard()
    if not head.spec.settings.start_commands or head.head.dashboard is None:
        return request
    address = join_address(*head.head.dashboard)
    known = {"RAY_DASHBOARD_ADDRESS": address, "RAY_API_SERVER_ADDRESS": f"http://{address}"}
    env = {name: text for name, text in known.items() if name not in handle.config.env}
    env |= request.runtime_env.get("env_vars", {})
    return attrs.evolve(request, runtime_env={**request.runtime_env, "env_vars": env})


def _check_for_submitter(given: Submission) -> None:
    names = ("runtime_env", "metadata", "num_cpus", "num_gpus", "memory", "resources")
    if unused := [name for name in names if getattr(given, name) is not None]:
        raise JobError(f"a submitter builds the request itself; move {unused[0]} into its command")


async def _run_submitter(handle: ClusterHandle, given: Submission, request: JobRequest) -> JobInfo:
    """Return once the job exists. A submitter that follows the logs is left to finish alone."""
    assert given.submitter is not None
    env = {
        "RAY_JOB_SUBMISSION_ID": request.id,
        "RAY_JOB_ENTRYPOINT": request.entrypoint,
        "PYTHONUNBUFFERED": values_of(handle.config.env).get("PYTHONUNBUFFERED", "1"),
    }
    if "working_dir" in request.runtime_env:
        env["RAY_JOB_WORKING_DIR"] = request.runtime_env["working_dir"]
    command = Request(
        command=given.submitter,
        env={**env, **(given.env or {})},
        timeout=handle.config.update.command_timeout_s,
        max_output=4000,
        step="submitter",
        detach=True,
    )
    running = asyncio.create_task(run_on(handle, await handle.running_head(), command))
    try:
        async for _ in Ticks(0.1, 0.5):
            ended = running.done()
            if info := await persistently(handle, lambda api: api.job(request.id)):
                return info
            if ended:
                break
        running.result()
    finally:
        await cancel(running)
    raise JobError(
        f"the submitter ended, but Ray has no job {request.id}; it must pass"
        " --submission-id $RAY_JOB_SUBMISSION_ID"
    )


def _check_same(info: JobInfo, request: JobRequest, given: Submission) -> None:
    if PAYLOAD_KEY in info.metadata:
        same = info.metadata[PAYLOAD_KEY] == request.metadata[PAYLOAD_KEY]
    else:
        # A submitter is free to change the entrypoint.
        same = given.submitter is not None or info.entrypoint == request.entrypoint
    if not same:
        raise JobError(
            f"a different job has the id {request.id}: its entrypoint, files, environment or"
            " resources are not these. Choose another job_id"
        )
